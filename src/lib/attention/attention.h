// Causal flash attention over pages, for any mix of prefilling and decoding sequences. An output's
// bits depend on its query, its position and the keys and values that it sees; never on the batch,
// chunking or thread count. The products are in 16-bit integers, so an output is within a few parts
// in 10,000 of its values' size. The views own nothing; team.h says how threads call it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kvkeep/attention_span.h"
#include "lib/attention/paged_kv.h"
#include "lib/team/team.h"

namespace kvkeep::kernels {

// `scale`, `soft_cap`, `max_alibi_bias` and `sinks` mean what they do in ggml's FLASH_ATTN_EXT.
struct Attention {
  PagedLayer layer;
  AttentionSpan span;
  int32_t heads = 0;  // A multiple of `layer.kv_heads`; neighbours share a KV head.
  float scale = 1;
  float soft_cap = 0;            // If not 0, a score s becomes soft_cap * tanh(s / soft_cap).
  float max_alibi_bias = 0;      // If above 0, scores then fall with distance, at a slope per head.
  const float* sinks = nullptr;  // [head] If given, one more score, whose value is zero.
  std::span<const PagedSequence> sequences;  // The step's own keys and values are already stored.
  HeadsView<const float> queries;            // [row][head][key_dim]
  HeadsView<float> outputs;                  // [row][head][value_dim]; must not overlap `queries`.
};

// Lets attention read a block once for many sequences that decode after it.
// Reorders a step's sequences so that those with common pages are neighbours, and sets their
// `shared_tokens`. Call it once a step for each layer group. Outputs are the same without it.
void GroupSharers(std::span<PagedSequence> sequences, int32_t block_tokens);

// Enough for any step of up to `threads` threads on sequences of up to `max_context_tokens`.
int64_t AttentionScratchBytes(const PagedLayer& layer, int32_t heads, int32_t max_context_tokens,
                              int32_t threads);

// `scratch` is 64-byte aligned.
void Attend(const Attention& attention, std::span<std::byte> scratch, Team& team);

}  // namespace kvkeep::kernels
