// A study as tables and as JSON. Both say that it is simulated.
#pragma once

#include <optional>
#include <vector>

#include "json/json.h"
#include "replay/prices.h"
#include "replay/simulation/study.h"
#include "report/table.h"

namespace kvkeep::sim {

std::vector<report::TitledTable> TablesOf(const Study& study, const std::optional<Prices>& prices);

Json ToJson(const Study& study, const std::optional<Prices>& prices);

}  // namespace kvkeep::sim
