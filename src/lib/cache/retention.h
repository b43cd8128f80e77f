// Retains the blocks from which a later request could continue a sequence.
#pragma once

#include <cstdint>

#include "lib/base/instant.h"
#include "lib/cache/block_pool.h"
#include "lib/cache/sequence.h"

namespace kvkeep {

// Covers the full blocks within the first `max_tokens` that are computed. Sliding layers keep only
// what is seen from there, and from the end of the prompt. Returns the tokens of the longest prefix
// that is now retained that long, which the pool's limits may have cut short.
int32_t RetainPrefix(KvCache& cache, const Sequence& sequence, int32_t prompt_tokens,
                     int32_t max_tokens, Instant until);

}  // namespace kvkeep
