// How long a step takes on some hardware. Plain values and pure functions.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "lib/base/instant.h"
#include "lib/plan/hardware.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::sim {

// One sequence's share of a step.
struct Work {
  int32_t first_position = 0;
  int32_t tokens = 0;
};

// Weights and attention each take as long as their reads or their arithmetic, whichever is slower.
struct CostModel {
  double step_seconds = 0;
  double weight_read_seconds = 0;  // For all of them, idle experts too.
  double active_share = 1;         // Of the weights, for one token.
  double token_seconds = 0;
  // For all layers together. Those with a window count as far as they see.
  double key_read_seconds = 0;
  double pair_seconds = 0;   // For one query and one key.
  double state_seconds = 0;  // To read and write one sequence's recurrent state.

  Seconds StepTime(const Layout& layout, std::span<const Work> step) const;
};

// What a server does for one user, with a cold prompt of this length.
struct Speed {
  int32_t prompt_tokens = 0;
  double prefill_tokens_per_second = 0;
  double decode_tokens_per_second = 0;
};

// The cost model that gives both speeds.
Result<CostModel> FitCostModel(const Layout& layout, int32_t step_tokens,
                               std::array<Speed, 2> speeds);

// From the card's peak rates, which `hardware` must have. `card` is one card's share of the KV.
Result<CostModel> CardCostModel(const plan::ModelSpec& model, const plan::Hardware& hardware,
                                const Layout& card);

}  // namespace kvkeep::sim
