#include "kernels/attention_plan.h"

#include <algorithm>
#include <bit>

#include "base/check.h"

namespace kvkeep::kernels {
namespace {

// A sequence is split if one of its tasks would be more than this part of a thread's share.
constexpr int64_t kMinTasksPerThread = 6;
// Room to split a short chunk, or a few decoding sequences, however short the longest context is.
constexpr int64_t kMinPartials = 4096;

int64_t ThreadFloats(const PagedLayer& layer) {
  return kTaskQueries * (2 * layer.key_dim + kSegmentTokens + 2 * PartialFloats(layer)) +
         kSegmentTokens * PaddedValueDim(layer) / 2 +
         kTileTokens * std::max(layer.key_dim, layer.value_dim);
}

ThreadScratch CarveScratch(const PagedLayer& layer, float* start) {
  ThreadScratch scratch{.queries = start};
  scratch.mean_terms = scratch.queries + int64_t{kTaskQueries} * layer.key_dim;
  scratch.scores = scratch.mean_terms + int64_t{kTaskQueries} * layer.key_dim;
  scratch.fresh = scratch.scores + int64_t{kTaskQueries} * kSegmentTokens;
  scratch.merged = scratch.fresh + kTaskQueries * PartialFloats(layer);
  scratch.values = reinterpret_cast<Half*>(scratch.merged + kTaskQueries * PartialFloats(layer));
  scratch.unpacked =
      reinterpret_cast<std::byte*>(scratch.values + kSegmentTokens * PaddedValueDim(layer));
  return scratch;
}

int64_t VisibleTokens(const Attention& attention, const PagedSequence& sequence) {
  return sequence.first_position + sequence.tokens -
         attention.span.FirstVisible(sequence.first_position);
}

}  // namespace

int64_t AttentionScratchBytes(const PagedLayer& layer, int32_t heads, int32_t max_context_tokens,
                              int32_t threads) {
  const int64_t partials =
      std::max(kMinPartials, int64_t{heads} * (max_context_tokens / kSegmentTokens + 1));
  return (threads * ThreadFloats(layer) + partials * PartialFloats(layer)) * sizeof(float);
}

AttentionPlan::AttentionPlan(const Attention& attention, std::span<std::byte> scratch,
                             Worker worker)
    : attention_(attention) {
  const PagedLayer& layer = attention.layer;
  KVKEEP_CHECK(layer.block_tokens >= kTileTokens &&
               std::has_single_bit<uint32_t>(layer.block_tokens) &&
               attention.heads % layer.kv_heads == 0);
  const std::span floats(reinterpret_cast<float*>(scratch.data()), scratch.size() / sizeof(float));
  KVKEEP_CHECK(floats.size() >= worker.count() * ThreadFloats(layer));
  scratch_ = CarveScratch(layer, &floats[worker.index() * ThreadFloats(layer)]);
  partials_ = floats.subspan(worker.count() * ThreadFloats(layer));

  int64_t work = 0;
  for (const PagedSequence& sequence : attention.sequences) {
    work += VisibleTokens(attention, sequence) * sequence.tokens * attention.heads;
  }
  max_task_work_ = worker.count() == 1 ? work : work / (kMinTasksPerThread * worker.count());
  while (end_.sequence < attention.sequences.size()) end_ = Next(end_);
}

AttentionTask AttentionPlan::Whole(const Cursor& cursor) const {
  const PagedLayer& layer = attention_.layer;
  const PagedSequence& sequence = attention_.sequences[cursor.sequence];
  AttentionTask task{.sequence = &sequence};
  task.queries = sequence.tokens * (attention_.heads / layer.kv_heads);
  task.first_segment = attention_.span.FirstVisible(sequence.first_position) / kSegmentTokens;
  task.segments =
      (sequence.first_position + sequence.tokens - 1) / kSegmentTokens + 1 - task.first_segment;
  task.segment_stride = task.queries * PartialFloats(layer);

  const int64_t work = VisibleTokens(attention_, sequence) * std::min(task.queries, kTaskQueries);
  const int64_t end = cursor.partial + task.segment_stride * task.segments * layer.kv_heads;
  if (task.segments > 1 && work > max_task_work_ && end <= partials_.size()) {
    task.partials = &partials_[cursor.partial];
  }
  return task;
}

AttentionPlan::Cursor AttentionPlan::Next(const Cursor& cursor) const {
  const AttentionTask whole = Whole(cursor);
  const int64_t kv_heads = attention_.layer.kv_heads;
  const int64_t tasks = kv_heads * hwy::DivCeil(whole.queries, kTaskQueries);
  if (!whole.partials) {
    return {cursor.sequence + 1, cursor.task + tasks, cursor.merge, cursor.partial};
  }
  return {cursor.sequence + 1, cursor.task + tasks * whole.segments,
          cursor.merge + kv_heads * whole.queries,
          cursor.partial + kv_heads * whole.segments * whole.segment_stride};
}

void AttentionPlan::Seek(Cursor& cursor, int64_t Cursor::* counter, int64_t index) const {
  for (Cursor next = Next(cursor); next.*counter <= index; next = Next(cursor)) cursor = next;
}

void AttentionPlan::Narrow(AttentionTask& task, int32_t kv_head, int32_t first_query,
                           int32_t queries) const {
  task.kv_head = kv_head;
  task.first_query = first_query;
  task.queries = std::min(queries, task.queries - first_query);
  if (!task.partials) return;
  task.partials +=
      task.segment_stride * task.segments * kv_head + first_query * PartialFloats(attention_.layer);
}

AttentionTask AttentionPlan::Task(int64_t index) {
  Seek(task_cursor_, &Cursor::task, index);
  AttentionTask task = Whole(task_cursor_);
  const int32_t kv_heads = attention_.layer.kv_heads;
  const int32_t runs = hwy::DivCeil(task.queries, kTaskQueries);
  const int64_t local = index - task_cursor_.task;
  // Late queries see the most, so they go first and the short tasks even out the end.
  Narrow(task, local % kv_heads, (runs - 1 - local / kv_heads % runs) * kTaskQueries, kTaskQueries);
  if (task.partials) {
    const int32_t segment = local / kv_heads / runs;
    task.first_segment += segment;
    task.segments = 1;
    task.partials += segment * task.segment_stride;
  }
  return task;
}

AttentionTask AttentionPlan::Merge(int64_t index) {
  Seek(merge_cursor_, &Cursor::merge, index);
  AttentionTask task = Whole(merge_cursor_);
  const int64_t local = index - merge_cursor_.merge;
  Narrow(task, local / task.queries, local % task.queries, 1);
  return task;
}

}  // namespace kvkeep::kernels
