// The tables that a plan's text and page have in common.
#pragma once

#include <vector>

#include "plan/plan.h"
#include "plan/size_units.h"
#include "report/table.h"

namespace kvkeep::plan {

std::vector<report::TitledTable> TablesOf(const Plan& plan, SizeUnits units);

}  // namespace kvkeep::plan
