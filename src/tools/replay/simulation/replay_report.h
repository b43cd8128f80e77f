// All that `kvkeep replay` reports: hit rates, what they save, and a simulation.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "tools/replay/hit_rates.h"
#include "tools/replay/prices.h"
#include "tools/replay/simulation/study.h"

namespace kvkeep {

struct ReplayReport {
  const Trace& trace;
  HitRates rates;
  std::optional<Prices> prices;
  std::optional<sim::Study> study;

  std::string Text() const;
  std::string JsonText() const;
  std::string Html(std::string_view title) const;
};

}  // namespace kvkeep
