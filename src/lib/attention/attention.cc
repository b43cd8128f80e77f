#include "lib/attention/attention.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "lib/attention/attention_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/attention/attention.cc"
#include <hwy/foreach_target.h>

#include "lib/attention/segment-inl.h"
#include "lib/attention/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// Slopes fall geometrically over the largest power of two of heads; further heads go in between.
float AlibiSlope(const Attention& attention, int32_t head) {
  const auto whole = static_cast<int32_t>(std::bit_floor<uint32_t>(attention.heads));
  const float rank = head < whole ? head + 1.0F : head - whole + 0.5F;
  return Exp2(-attention.max_alibi_bias * rank / whole);
}

// Runs one task on one thread. Queries are numbered from the task's first.
class TaskRunner {
 public:
  TaskRunner(const Attention& attention, const ThreadScratch& scratch, const AttentionTask& task)
      : attention_(attention),
        scratch_(scratch),
        task_(task),
        padded_dim_(PaddedValueDim(attention.layer)),
        partial_floats_(PartialFloats(attention.layer)) {
    const int32_t group = attention.heads / attention.layer.kv_heads;
    for (int32_t i = 0; i < task.queries; ++i) {
      const int32_t index = (task.first_query + i) / group;
      const PagedSequence& sequence = task.sequences[task.sequences.size() > 1 ? index : 0];
      const int32_t token = task.sequences.size() > 1 ? 0 : index;
      const int32_t position = sequence.first_position + token;
      queries_[i] = {&sequence, sequence.first_row + token,
                     task.kv_head * group + (task.first_query + i) % group, position,
                     attention.span.FirstVisible(position)};
    }
  }

  // Merges as it goes, unless the sequence is split: its partials are then left for Merge.
  void Attend() {
    PackQueries();
    const HeadTiles head(attention_.layer, task_.kv_head);
    if (!task_.partials) StartMerging();
    for (int32_t i = 0; i < task_.segments; ++i) {
      const int32_t segment = task_.first_segment + i;
      float* partials = task_.partials ? task_.partials + i * task_.segment_stride : scratch_.fresh;
      for (int64_t first = 0; first < task_.queries;) {
        const int64_t end = EndOfReaders(segment, first);
        MakePartials(head, segment, {first, end}, partials);
        first = end;
      }
      if (!task_.partials) MergeSegment(segment, partials);
    }
    if (!task_.partials) WriteOutputs();
  }

  void Merge() {
    StartMerging();
    for (int32_t i = 0; i < task_.segments; ++i) {
      MergeSegment(task_.first_segment + i, task_.partials + i * task_.segment_stride);
    }
    WriteOutputs();
  }

 private:
  struct Query {
    const PagedSequence* sequence;
    int32_t row;
    int32_t head;
    int32_t position;
    int32_t first_visible;
  };

  // What any of `count` queries sees of a segment.
  Range Visible(int32_t segment, int64_t first, int64_t count) const {
    const int32_t start = segment * kSegmentTokens;
    return {std::max(queries_[first].first_visible - start, 0),
            std::min(queries_[first + count - 1].position + 1 - start, kSegmentTokens)};
  }

  // The end of the run of queries, from `first` on, that find a segment in the same pages.
  int64_t EndOfReaders(int32_t segment, int64_t first) const {
    if (task_.sequences.size() == 1) return task_.queries;
    int64_t end = first + 1;
    while (end < task_.queries &&
           (queries_[end].sequence == queries_[end - 1].sequence ||
            queries_[end].sequence->shared_tokens >= (segment + 1) * kSegmentTokens)) {
      ++end;
    }
    return end;
  }

  // Scores come out in units of log 2, or of the soft cap, since the queries are scaled here.
  void PackQueries() {
    const PagedLayer& layer = attention_.layer;
    const int64_t dim = layer.key_dim;
    const float scale = attention_.soft_cap == 0 ? attention_.scale * kLog2E
                                                 : attention_.scale / attention_.soft_cap;
    auto* query = reinterpret_cast<float*>(scratch_.keys);
    for (int32_t i = 0; i < task_.queries; ++i) {  // Another core may have computed them.
      const float* from = attention_.queries.at(queries_[i].row, queries_[i].head);
      for (int64_t d = 0; d < dim; d += kTileWidth) hwy::Prefetch(from + d);
    }
    for (int32_t i = 0; i < task_.queries; ++i) {
      const float* from = attention_.queries.at(queries_[i].row, queries_[i].head);
      const int64_t index = InterleavedIndex(i, dim);
      float* to = scratch_.queries + index;
      if (!IsQuantised(layer, KvSide::kKeys)) {
        HWY_UNROLL(4)
        for (int64_t d = 0; d < dim; ++d) to[d * kTileRows] = from[d] * scale;
        continue;
      }
      for (int64_t d = 0; d < dim; ++d) query[d] = from[d] * scale;
      if (HasTurningMeans(layer)) {
        MeanTerms(layer, task_.kv_head, query, scratch_.mean_terms + index, kTileRows);
      }
      TransformQuery(layer, task_.kv_head, query);
      for (int64_t d = 0; d < dim; ++d) to[d * kTileRows] = query[d];
    }
  }

  // The partials of queries that see nothing of the segment are left arbitrary.
  void MakePartials(const HeadTiles& head, int32_t index, Range readers, float* partials) {
    const Range all = Visible(index, readers.first, readers.end - readers.first);
    if (all.empty()) return;
    const Segment segment(head, queries_[readers.first].sequence->pages, index, all,
                          /*goes_on=*/index + 1 < task_.first_segment + task_.segments, scratch_);
    if (segment.all_holes()) {
      for (int64_t i = readers.first; i < readers.end; ++i)
        Clear(partials + i * partial_floats_, kNoScores);
      return;
    }
    ForEachTileFrom(readers.first, readers.end, [&](auto rows, int64_t first) HWY_ATTR {
      constexpr int kRows = decltype(rows)::value;
      const Range range = Visible(index, first, kRows);
      if (range.empty()) return;
      const int64_t query = InterleavedIndex(first, attention_.layer.key_dim);
      float* tile_partials = partials + first * partial_floats_;
      segment.Score<kRows>(scratch_.queries + query, scratch_.mean_terms + query, range,
                           scratch_.scores);
      Weigh(segment, index, {first, first + kRows}, range, tile_partials);
      segment.SumValues<kRows>(scratch_.scores, range, tile_partials);
    });
  }

  // Turns a tile of queries' scores into weights, all through `range`.
  HWY_NOINLINE void Weigh(const Segment& segment, int32_t index, Range queries, Range range,
                          float* partials) const {
    const Range tiles{range.first_tile() * kTileTokens, range.end_tile() * kTileTokens};
    const int64_t rows = queries.end - queries.first;
    const bool plain =
        attention_.soft_cap == 0 && attention_.max_alibi_bias <= 0 && segment.Covers(tiles);
    for (int64_t row = 0; row < rows; ++row) {
      const Range own = Visible(index, queries.first + row, 1);
      if (plain && own == tiles) continue;
      Adjust(segment, index, queries.first + row, tiles, scratch_.scores + row * kScoreStride);
    }
    WeighScores(scratch_.scores + tiles.first, rows, tiles.end - tiles.first,
                partials + padded_dim_, partial_floats_);
  }

  // Caps, biases and masks one query's scores. `range` is whole tiles.
  HWY_NOINLINE void Adjust(const Segment& segment, int32_t index, int64_t query, Range range,
                           float* scores) const {
    const auto [first, end] = range;
    const Range own = Visible(index, query, 1);
    if (own.empty()) return std::fill(scores + first, scores + end, kMasked);
    const std::span<float> tiles(scores + first, scores + end);
    if (attention_.soft_cap != 0) CapScores(tiles, attention_.soft_cap * kLog2E);
    if (attention_.max_alibi_bias > 0) {
      AddAlibi(tiles, AlibiSlope(attention_, queries_[query].head) * kLog2E,
               int64_t{index} * kSegmentTokens + first - queries_[query].position);
    }
    std::fill(scores + first, scores + own.first, kMasked);
    std::fill(scores + own.end, scores + end, kMasked);
    segment.MaskHoles(range, kMasked, scores);
  }

  void Clear(float* partial, Normalizer normalizer) const {
    std::fill_n(partial, padded_dim_, 0.0F);
    NormalizerOf(partial, padded_dim_) = normalizer;
  }

  // A sink is a first partial with no value, so it needs no case of its own in merging.
  Normalizer SinkOf(int32_t query) const {
    return attention_.sinks ? Normalizer{attention_.sinks[queries_[query].head] * kLog2E, 1}
                            : Normalizer{kMasked, 0};
  }

  void StartMerging() {
    for (int32_t i = 0; i < task_.queries; ++i)
      Clear(scratch_.merged + i * partial_floats_, SinkOf(i));
  }

  void MergeSegment(int32_t segment, float* partials) {
    int32_t seeing[kTaskQueries];
    size_t count = 0;
    for (int32_t i = 0; i < task_.queries; ++i) {
      if (!Visible(segment, i, 1).empty()) seeing[count++] = i;
    }
    MergePartials(partials, scratch_.merged, {seeing, count}, partial_floats_, padded_dim_);
  }

  void WriteOutputs() {
    for (int32_t i = 0; i < task_.queries; ++i) {
      float* merged = scratch_.merged + i * partial_floats_;
      const Normalizer total = NormalizerOf(merged, padded_dim_);
      const Floats scale = hn::Set(kFloats, 1 / total.sum);
      for (int64_t d = 0; d < padded_dim_; d += kLanes) {
        hn::StoreU(hn::Mul(hn::LoadU(kFloats, merged + d), scale), kFloats, merged + d);
      }
      if (IsQuantised(attention_.layer, KvSide::kValues)) {
        // The values' mean counts only for the weight that the sink did not take.
        const float weight = 1 - Exp2(SinkOf(i).max - total.max) / total.sum;
        FromStored(attention_.layer, KvSide::kValues, task_.kv_head, 0, weight, merged);
      }
      std::copy_n(merged, attention_.layer.value_dim,
                  attention_.outputs.at(queries_[i].row, queries_[i].head));
    }
  }

  const Attention& attention_;
  const ThreadScratch& scratch_;
  AttentionTask task_;
  int64_t padded_dim_;
  int64_t partial_floats_;
  Query queries_[kTaskQueries];
};

void RunAttention(const Attention& attention, std::span<std::byte> scratch, Team& team) {
  const AttentionPlan plan(attention, scratch, team.threads());
  team.Run(plan.tasks(), Sharing::kInTurn, [&](Worker& worker) HWY_ATTR {
    AttentionPlan own = plan;
    const ThreadScratch own_scratch = plan.ScratchOf(worker.index());
    while (const auto task = worker.Next())
      TaskRunner(attention, own_scratch, own.Task(*task)).Attend();
  });
  team.Run(plan.merges(), Sharing::kNear, [&](Worker& worker) HWY_ATTR {
    AttentionPlan own = plan;
    const ThreadScratch own_scratch = plan.ScratchOf(worker.index());
    while (const auto task = worker.Next())
      TaskRunner(attention, own_scratch, own.Merge(*task)).Merge();
  });
}

}  // namespace
}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvkeep::kernels {

HWY_EXPORT(RunAttention);

void Attend(const Attention& attention, std::span<std::byte> scratch, Team& team) {
  HWY_DYNAMIC_DISPATCH(RunAttention)(attention, scratch, team);
}

}  // namespace kvkeep::kernels
#endif
