// A limit on the earlier tokens that a request keeps, whatever its length. Lossy: the model no
// longer sees what is dropped. A plain value.
#pragma once

#include <cstdint>

#include "kvkeep/result.h"

namespace kvkeep {

inline constexpr int32_t kMaxBoundTokens = 1 << 28;

// Each count is rounded up to whole blocks. With no window and no budget, nothing is dropped.
struct ContextBound {
  // The latest tokens, which are always kept. Under a budget, 0 means a quarter of it.
  int32_t window_tokens = 0;
  // The first tokens, which are always kept: most heads rest their attention on them.
  int32_t sink_tokens = 4;
  // All that is kept: sinks, window, and those of the blocks between that the executor rates best.
  int32_t budget_tokens = 0;

  constexpr bool drops() const { return window_tokens > 0 || budget_tokens > 0; }

  bool operator==(const ContextBound&) const = default;
};

// Counts are from 0 to kMaxBoundTokens, and a budget is more than its sinks and window together.
Status CheckContextBound(const ContextBound& bound);

}  // namespace kvkeep
