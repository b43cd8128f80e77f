// A study as tables and as JSON. Both say that it is simulated.
#pragma once

#include <optional>
#include <vector>

#include "lib/json/json.h"
#include "tools/replay/prices.h"
#include "tools/replay/simulation/study.h"
#include "tools/report/table.h"

namespace kvkeep::sim {

std::vector<report::TitledTable> TablesOf(const Study& study, const std::optional<Prices>& prices);

Json ToJson(const Study& study, const std::optional<Prices>& prices);

}  // namespace kvkeep::sim
