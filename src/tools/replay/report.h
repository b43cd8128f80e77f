// All that `kvkeep replay` reports: hit rates, what they save, and a simulation.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "tools/replay/checkpoint_rates.h"
#include "tools/replay/hit_rates.h"
#include "tools/replay/simulation/simulate.h"

namespace kvkeep {

// For a million tokens, in any one currency.
struct Prices {
  double input = 0;
  double cached = 0;
  double output = 0;
};

struct Bill {
  double without_cache = 0;
  double with_cache = 0;
  double input_saving = 0;  // Shares of the cost without a cache.
  double saving = 0;
};

Bill BillFor(const sim::TokenCounts& tokens, const Prices& prices);

struct ReplayReport {
  const Trace& trace;
  HitRates rates;
  // For a model with recurrent state. They take the place of `rates.results`, which are then none.
  std::optional<CheckpointRates> checkpoints;
  std::optional<Prices> prices;
  std::optional<sim::Study> study;
  int64_t block_bytes = 0;        // Of one of the trace's blocks, if that is known.
  bool is_cost_of_model = false;  // Or else the rates' compute is by TypicalPrefillCost.

  std::string Text() const;
  std::string JsonText() const;
  std::string Html(std::string_view title) const;
};

}  // namespace kvkeep
