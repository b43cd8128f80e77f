#include "lib/cuda/attention_plan.h"

#include <algorithm>

namespace kvkeep::cuda {
namespace {

// The task of some queries, over all that they see.
AttentionTask WholeTask(const SequencePlace& sequence, AttentionSpan span, int32_t group,
                        int32_t first_query, int32_t max_queries) {
  AttentionTask task{.sequence = sequence,
                     .first_query = first_query,
                     .queries = std::min(max_queries, sequence.tokens * group - first_query)};
  const int32_t first = sequence.first_position + first_query / group;
  const int32_t last = sequence.first_position + (first_query + task.queries - 1) / group;
  task.first_tile = span.FirstVisible(first) / kernels::kTileTokens;
  task.end_tile = last / kernels::kTileTokens + 1;
  return task;
}

}  // namespace

AttentionPlan PlanAttention(std::span<const SequencePlace> sequences, AttentionSpan span,
                            int32_t group) {
  AttentionPlan plan;
  for (const SequencePlace& sequence : sequences) {
    const bool decode = sequence.tokens <= kMaxDecodeTokens;
    const AttentionTask all = WholeTask(sequence, span, group, 0, sequence.tokens * group);
    const int32_t first_segment = all.first_tile / kSegmentTiles;
    const int32_t count = decode ? (all.end_tile - 1) / kSegmentTiles + 1 - first_segment : 1;
    const int32_t step = decode ? kWarpQueries : kWarpQueries * kPrefillWarps;
    for (int32_t i = 0; i < count; ++i) {
      for (int64_t first = 0; first < all.queries; first += step) {
        AttentionTask task = WholeTask(sequence, span, group, first, step);
        task.partials = {plan.partials + i, count};
        if (decode) {
          task.first_tile = std::max(task.first_tile, (first_segment + i) * kSegmentTiles);
          task.end_tile = std::min(task.end_tile, (first_segment + i + 1) * kSegmentTiles);
        }
        (decode ? plan.decode : plan.prefill).push_back(task);
      }
    }
    for (int32_t token = 0; token < sequence.tokens; ++token, plan.partials += count) {
      plan.rows.push_back({plan.partials, count});
    }
  }
  // Blocks start roughly in order, and the longest should not be left for last.
  std::ranges::stable_sort(
      plan.prefill, {}, [](const AttentionTask& task) { return task.first_tile - task.end_tile; });
  return plan;
}

}  // namespace kvkeep::cuda
