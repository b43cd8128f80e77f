// When restoring a prompt's KV from a tier is faster than computing it again. These are estimates
// from peak rates, for one request on an idle replica.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "kvkeep/attention_span.h"
#include "lib/plan/plan.h"

namespace kvkeep::plan {

// What a well-tuned server reaches in a prefill.
inline constexpr double kShareOfPeakFlops = 0.5;
// What the store reaches of a disk's direct rate.
inline constexpr double kShareOfDiskRate = 0.75;
// An engine learns of a look-up's end, and then of a read's, only between its steps.
inline constexpr double kStoreLatencySeconds = 0.02;

struct RestoreSource {
  std::string_view id;  // "engine_ram", "store_ram" or "disk".
  std::string_view label;
  double seconds = 0;                   // For the plan's context.
  std::optional<bool> beats_recompute;  // Likewise. Absent if recomputing cannot be timed.
  // The shortest prompt that it wins for. Absent too if there is none within the model's context.
  std::optional<int32_t> break_even_tokens;
};

struct RestoreEstimate {
  int64_t bytes = 0;  // That a tier holds for the plan's context.
  // These two need a known card, and the model's active parameters.
  std::optional<double> flops_per_second;  // Of a replica.
  std::optional<double> recompute_seconds;
  // The slowest disk that ties at the plan's context. Absent if none is fast enough.
  std::optional<int64_t> break_even_disk_rate;
  std::vector<RestoreSource> sources;
};

RestoreEstimate EstimateRestore(const Plan& plan);

// To compute a prompt of so many tokens. The model's weights must be known.
double PrefillFlops(const ModelSpec& model, int32_t tokens);

// The keys that all queries before `end` see together.
double PairsBefore(AttentionSpan span, int32_t end);

// How many cards' shares a tier holds. A latent is the same on each, and is stored once.
int32_t StoredShares(const Plan& plan);

}  // namespace kvkeep::plan
