// A trace's hit rates, for a terminal, a program or a page.
#pragma once

#include <string>

#include "lib/json/json.h"
#include "tools/replay/hit_rates.h"
#include "tools/report/page.h"

namespace kvkeep {

std::string HitRatesText(const Trace& trace, const HitRates& rates);

// An object with `version`, `trace` and `results`.
Json HitRatesJson(const Trace& trace, const HitRates& rates);

void AddHitRates(const Trace& trace, const HitRates& rates, report::Page& page);

}  // namespace kvkeep
