// Lets attention read a block once for many sequences that decode after it.
#pragma once

#include <cstdint>
#include <span>

#include "lib/attention/paged_kv.h"

namespace kvkeep::kernels {

// Reorders a step's sequences so that those with common pages are neighbours, and sets their
// `shared_tokens`. Call it once a step for each layer group. Outputs are the same without it.
void GroupSharers(std::span<PagedSequence> sequences, int32_t block_tokens);

}  // namespace kvkeep::kernels
