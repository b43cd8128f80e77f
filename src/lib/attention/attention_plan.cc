#include "lib/attention/attention_plan.h"

#include <algorithm>
#include <bit>

#include "lib/base/check.h"

namespace kvkeep::kernels {
namespace {

// A sequence is split if one of its tasks would be more than this part of a thread's share.
constexpr int64_t kMinTasksPerThread = 6;
// Room to split a short chunk, or a few decoding sequences, however short the longest context is.
constexpr int64_t kMinPartials = 8192;
// Merging less than this takes no longer than bringing in another thread.
constexpr int64_t kMergeRunFloats = 16384;

// Calls `place(member, floats)` for each array of a thread's scratch. All are whole cache lines.
template <typename Place>
void ForEachArray(const PagedLayer& layer, const Place& place) {
  const int64_t key_dim = PaddedKeyDim(layer);
  const int64_t value_dim = PaddedValueDim(layer);
  place(&ThreadScratch::queries, hwy::DivCeil(key_dim, 2 * kRowPairs) * kQueryPartPairs);
  place(&ThreadScratch::mean_terms, kTaskQueries * key_dim);
  place(&ThreadScratch::scores, kTileQueries * kScoreStride);
  place(&ThreadScratch::weights, kTileQueries * kRowStride);
  place(&ThreadScratch::fresh, kTileQueries * PartialFloats(layer));
  place(&ThreadScratch::merged, kTaskQueries * PartialFloats(layer));
  place(&ThreadScratch::keys, kRowPairs * key_dim);
  place(&ThreadScratch::values, value_dim / 16 * kValueTilePairs);
  place(&ThreadScratch::unpacked, kTilePairs * std::max(key_dim, value_dim));
  place(&ThreadScratch::padded, kTilePairs * std::max(key_dim, value_dim));
}

int64_t ThreadFloats(const PagedLayer& layer) {
  int64_t total = 0;
  ForEachArray(layer, [&](auto, int64_t floats) { total += floats; });
  return total;
}

ThreadScratch CarveScratch(const PagedLayer& layer, float* start) {
  ThreadScratch scratch{};
  ForEachArray(layer, [&]<typename T>(T* ThreadScratch::* array, int64_t floats) {
    scratch.*array = reinterpret_cast<T*>(start);
    start += floats;
  });
  return scratch;
}

int64_t VisibleTokens(const Attention& attention, const PagedSequence& sequence) {
  return sequence.first_position + sequence.tokens -
         attention.span.FirstVisible(sequence.first_position);
}

}  // namespace

void GroupSharers(std::span<PagedSequence> sequences, int32_t block_tokens) {
  const auto decoding = std::span(
      sequences.begin(), std::ranges::partition(sequences, [](const PagedSequence& sequence) {
                           return sequence.tokens == 1;
                         }).begin());
  // In this order, the longest common prefix of any two is that of some neighbours between them.
  std::ranges::sort(decoding, [](const PagedSequence& a, const PagedSequence& b) {
    return std::ranges::lexicographical_compare(a.pages, b.pages);
  });
  for (size_t i = 1; i < decoding.size(); ++i) {
    const PagedSequence& previous = decoding[i - 1];
    PagedSequence& sequence = decoding[i];
    const int64_t pages =
        std::ranges::mismatch(sequence.pages, previous.pages).in1 - sequence.pages.begin();
    sequence.shared_tokens = static_cast<int32_t>(std::min<int64_t>(
        {pages * block_tokens, sequence.first_position, previous.first_position}));
  }
}

int64_t AttentionScratchBytes(const PagedLayer& layer, int32_t heads, int32_t max_context_tokens,
                              int32_t threads) {
  const int64_t partials =
      std::max(kMinPartials, int64_t{heads} * (max_context_tokens / kSegmentTokens + 1));
  return (threads * ThreadFloats(layer) + partials * PartialFloats(layer)) * sizeof(float);
}

AttentionPlan::AttentionPlan(const Attention& attention, std::span<std::byte> scratch,
                             int32_t threads)
    : attention_(attention) {
  const PagedLayer& layer = attention.layer;
  KVKEEP_CHECK(layer.block_tokens >= kTileTokens &&
               std::has_single_bit<uint32_t>(layer.block_tokens) &&
               attention.heads % layer.kv_heads == 0);
  const std::span floats(reinterpret_cast<float*>(scratch.data()), scratch.size() / sizeof(float));
  KVKEEP_CHECK(floats.size() >= threads * ThreadFloats(layer));
  scratch_ = floats.data();
  partials_ = floats.subspan(threads * ThreadFloats(layer));

  int64_t work = 0;
  for (const PagedSequence& sequence : attention.sequences) {
    work += VisibleTokens(attention, sequence) * sequence.tokens * attention.heads;
    // Tasks with few queries wait for memory. That is half again as fast for a thread that has just
    // read the neighbouring KV head, whose addresses translate alike.
    if (int64_t{sequence.tokens} * attention.heads > int64_t{kFewestTaskQueries} * layer.kv_heads) {
      sharing_ = Sharing::kInTurn;
    }
  }
  max_task_work_ = threads == 1 ? work : hwy::DivCeil(work, kMinTasksPerThread * threads);
  while (end_.sequence < attention.sequences.size()) end_ = ShareAt(end_).end;
}

ThreadScratch AttentionPlan::ScratchOf(int32_t thread) const {
  return CarveScratch(attention_.layer, scratch_ + thread * ThreadFloats(attention_.layer));
}

int64_t AttentionPlan::merge_runs() const {
  return std::min(merges(), hwy::DivCeil(end_.partial, kMergeRunFloats));
}

// One that has more of its own than it shares would make the task lopsided.
size_t AttentionPlan::CountSharers(size_t first) const {
  if (attention_.span.kind != AttentionSpan::Kind::kFull) return 1;
  const std::span rest = attention_.sequences.subspan(first);
  size_t count = 1;
  while (count < rest.size() && rest[count].shared_tokens >= kSegmentTokens &&
         rest[count].shared_tokens >=
             std::max(rest[count].first_position, rest[count - 1].first_position) / 2 &&
         (count + 1) * attention_.heads <= size_t{kTaskQueries} * attention_.layer.kv_heads) {
    ++count;
  }
  return count;
}

// A sequence whose partials do not fit in the scratch is left whole, which changes no bit.
AttentionPlan::Share AttentionPlan::ShareAt(const Cursor& cursor) const {
  const PagedLayer& layer = attention_.layer;
  AttentionTask task{
      .sequences = attention_.sequences.subspan(cursor.sequence, CountSharers(cursor.sequence))};
  const PagedSequence& longest =
      *std::ranges::max_element(task.sequences, {}, &PagedSequence::first_position);
  task.queries = longest.tokens * task.sequences.size() * (attention_.heads / layer.kv_heads);
  task.first_segment = attention_.span.FirstVisible(longest.first_position) / kSegmentTokens;
  task.segments =
      (longest.first_position + longest.tokens - 1) / kSegmentTokens + 1 - task.first_segment;
  task.segment_stride = task.queries * PartialFloats(layer);

  Share share{.start = cursor, .end = cursor, .whole = task, .parts = 1};
  const int64_t visible = std::max<int64_t>(1, VisibleTokens(attention_, longest));
  share.task_queries =
      std::clamp<int64_t>(max_task_work_ / visible / kFewestTaskQueries * kFewestTaskQueries,
                          kFewestTaskQueries, kTaskQueries);
  const int64_t work = visible * std::min(task.queries, share.task_queries);
  const int64_t end = cursor.partial + task.segment_stride * task.segments * layer.kv_heads;
  if (task.segments > 1 && work > max_task_work_ && end <= partials_.size()) {
    share.whole.partials = &partials_[cursor.partial];
    share.parts = std::min<int64_t>(task.segments, hwy::DivCeil(work, max_task_work_));
    // Few queries are quickly packed again, and a thread then reads a block's heads in a row.
    if (task.queries <= kFewQueries) share.parts = task.segments;
    share.end.merge += int64_t{layer.kv_heads} * task.queries;
    share.end.partial = end;
  }
  share.end.sequence += task.sequences.size();
  share.end.task +=
      int64_t{share.parts} * layer.kv_heads * hwy::DivCeil(task.queries, share.task_queries);
  return share;
}

void AttentionPlan::Seek(Share& share, int64_t Cursor::* counter, int64_t index) const {
  if (index < share.start.*counter) share = {};
  while (share.end.*counter <= index) share = ShareAt(share.end);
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
  Seek(task_share_, &Cursor::task, index);
  AttentionTask task = task_share_.whole;
  const int32_t kv_heads = attention_.layer.kv_heads;
  const int32_t queries = task_share_.task_queries;
  const int32_t runs = hwy::DivCeil(task.queries, queries);
  const int64_t local = index - task_share_.start.task;
  // Late queries see the most, so they go first and the short tasks even out the end.
  Narrow(task, local % kv_heads, (runs - 1 - local / kv_heads % runs) * queries, queries);
  if (task.partials) {
    const int64_t part = local / kv_heads / runs;
    const int32_t first = task.segments * part / task_share_.parts;
    task.segments = task.segments * (part + 1) / task_share_.parts - first;
    task.first_segment += first;
    task.partials += first * task.segment_stride;
  }
  return task;
}

AttentionTask AttentionPlan::Merge(int64_t index) {
  Seek(merge_share_, &Cursor::merge, index);
  AttentionTask task = merge_share_.whole;
  const int64_t local = index - merge_share_.start.merge;
  Narrow(task, local / task.queries, local % task.queries, 1);
  return task;
}

}  // namespace kvkeep::kernels
