// The tables that a plan's text and page have in common.
#pragma once

#include <vector>

#include "lib/plan/plan.h"
#include "lib/plan/size_units.h"
#include "tools/report/table.h"

namespace kvkeep::plan {

std::vector<report::TitledTable> TablesOf(const Plan& plan, SizeUnits units);

}  // namespace kvkeep::plan
