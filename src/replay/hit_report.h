// A trace's hit rates, for a terminal, a program or a page.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "replay/hit_rates.h"
#include "report/page.h"

namespace kvkeep {

std::string HitRatesText(const Trace& trace, const HitRates& rates);

// An object with `version`, `trace` and `results`.
nlohmann::ordered_json HitRatesJson(const Trace& trace, const HitRates& rates);

void AddHitRates(const Trace& trace, const HitRates& rates, report::Page& page);

}  // namespace kvkeep
