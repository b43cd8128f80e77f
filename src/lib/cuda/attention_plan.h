// Cuts one step's attention into the tasks of thread blocks. One plan serves all layers of a group.
//
// A context is cut into segments at fixed positions. Each is summed by itself, and the sums are
// merged in order. Decode gives each segment a block and leaves the merging to a later kernel, and
// prefill merges as it goes. The arithmetic is the same, and so are the bits.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kvkeep/attention_span.h"
#include "lib/attention/page_tile.h"

namespace kvkeep::cuda {

inline constexpr int32_t kSegmentTiles = 16;
inline constexpr int32_t kWarpQueries = 16;
inline constexpr int32_t kPrefillWarps = 4;
// A sequence with no more tokens than this in a step is split over its context.
inline constexpr int32_t kMaxDecodeTokens = 8;

// One sequence's share of a step.
struct SequencePlace {
  int32_t first_page = 0;  // Of its table, among the step's pages.
  int32_t first_position = 0;
  int32_t tokens = 0;
  int32_t first_row = 0;
};

// A row has so many partial results, each for all of its heads.
struct RowPartials {
  int32_t first = 0;
  int32_t count = 0;
};

// For each KV head. Query q of a sequence is token q / group and head q % group of that KV head.
struct AttentionTask {
  SequencePlace sequence;
  int32_t first_query = 0;
  int32_t queries = 0;
  int32_t first_tile = 0;
  int32_t end_tile = 0;
  RowPartials partials;  // Token t's result is partial `first + t * count`.
};

struct AttentionPlan {
  std::vector<AttentionTask> decode;   // Of up to kWarpQueries queries, within one segment.
  std::vector<AttentionTask> prefill;  // Of up to kPrefillWarps times as many.
  std::vector<RowPartials> rows;
  int32_t partials = 0;
};

// `group` query heads share each KV head.
AttentionPlan PlanAttention(std::span<const SequencePlace> sequences, AttentionSpan span,
                            int32_t group);

}  // namespace kvkeep::cuda
