#include "lib/attention/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>

#include "lib/attention/attention_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/attention/attention.cc"
#include <hwy/foreach_target.h>

#include "lib/attention/pairs-inl.h"
#include "lib/attention/segment-inl.h"
#include "lib/attention/softmax-inl.h"
#include "lib/attention/transform-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// Queries and outputs are prefetched this many ahead.
constexpr int32_t kLeadQueries = 6;

HWY_INLINE void ScaleRow(const float* from, int64_t count, float factor, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    hn::StoreU(hn::Mul(hn::LoadU(kFloats, from + i), hn::Set(kFloats, factor)), kFloats, to + i);
  }
  for (; i < count; ++i) to[i] = from[i] * factor;
}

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
  // Before its last stretch it calls `afterwards` for what the thread will read next.
  template <typename Afterwards>
  void Attend(const TileFinder& finder, Lookahead& ahead, const Afterwards& afterwards) {
    PackQueries();
    if (!task_.partials) StartMerging();
    const int32_t end = task_.first_segment + task_.segments;
    Range readers = ReadersFrom(task_.first_segment, 0);
    Stretch stretch = StretchOf(task_.first_segment, readers);
    for (int32_t segment = task_.first_segment; segment < end;) {
      if (readers.end == task_.queries) ++segment;
      const Range next_readers = ReadersFrom(segment, readers.end % task_.queries);
      const Stretch next = segment < end ? StretchOf(segment, next_readers) : afterwards();
      ahead.Follow(stretch, next);
      AttendTo(stretch, readers, finder, ahead);
      readers = next_readers;
      stretch = next;
    }
    if (!task_.partials) WriteOutputs();
  }

  void Merge() {
    for (int32_t i = 0; i < task_.segments; ++i) {  // Other cores have made some.
      const float* partial = task_.partials + i * task_.segment_stride;
      for (int64_t d = 0; d < partial_floats_; d += kTileWidth) hwy::Prefetch(partial + d);
    }
    StartMerging();
    for (int32_t i = 0; i < task_.segments; ++i) {
      MergeIn(task_.partials + i * task_.segment_stride, 0, task_.queries);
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
    float unit;  // What an integer of the rounded query is worth.
  };

  // What any of `count` queries sees of a segment.
  Range Visible(int32_t segment, int64_t first, int64_t count) const {
    const int32_t start = segment * kSegmentTokens;
    return {std::max(queries_[first].first_visible - start, 0),
            std::min(queries_[first + count - 1].position + 1 - start, kSegmentTokens)};
  }

  // The run of queries, from `first` on, that find a segment in the same pages.
  Range ReadersFrom(int32_t segment, int64_t first) const {
    if (task_.sequences.size() == 1) return {first, task_.queries};
    int64_t end = first + 1;
    while (end < task_.queries &&
           (queries_[end].sequence == queries_[end - 1].sequence ||
            queries_[end].sequence->shared_tokens >= (segment + 1L) * kSegmentTokens)) {
      ++end;
    }
    return {first, end};
  }

  Stretch StretchOf(int32_t segment, Range readers) const {
    return {queries_[readers.first].sequence->pages, task_.kv_head, segment,
            Visible(segment, readers.first, readers.end - readers.first)};
  }

  // For a loop over the queries' rows of `view`, which is at `query`.
  template <typename T>
  HWY_INLINE void PrefetchAhead(HeadsView<T> view, int64_t dim, int32_t query) const {
    const int32_t end = std::min(query + kLeadQueries + 1, task_.queries);
    for (int32_t i = query == 0 ? 0 : query + kLeadQueries; i < end; ++i) {
      const float* row = view.at(queries_[i].row, queries_[i].head);
      for (int64_t d = 0; d < dim; d += kTileWidth) hwy::Prefetch(row + d);
    }
  }

  // Scores come out in units of log 2, or of the soft cap, since the queries are scaled here.
  void PackQueries() {
    const PagedLayer& layer = attention_.layer;
    const int64_t dim = layer.key_dim;
    const float scale = attention_.soft_cap == 0 ? attention_.scale * kLog2E
                                                 : attention_.scale / attention_.soft_cap;
    auto* query = reinterpret_cast<float*>(scratch_.unpacked);
    std::fill(query + dim, query + PaddedKeyDim(layer), 0.0F);
    const HeadTransform transform(layer, KvSide::kKeys, task_.kv_head);
    std::optional<MeanTermsOfHead> mean_terms;
    if (HasTurningMeans(layer)) {
      mean_terms.emplace(layer, task_.kv_head, reinterpret_cast<float*>(scratch_.padded));
    }
    for (int32_t i = 0; i < task_.queries; ++i) {
      PrefetchAhead(attention_.queries, dim, i);  // Another core may have computed them.
      const float* from = attention_.queries.at(queries_[i].row, queries_[i].head);
      if (IsQuantised(layer, KvSide::kKeys)) {
        transform.TransformQuery(from, scale, query);
        if (mean_terms) mean_terms->Make(from, scale, scratch_.mean_terms + i * dim);
      } else {
        ScaleRow(from, dim, scale, query);
      }
      queries_[i].unit = RoundQuery(query, PaddedKeyDim(layer), scratch_.queries + i * kRowStride);
    }
  }

  // A query's partial in a split sequence.
  float* PartialOf(int32_t segment, int64_t query) const {
    return task_.partials + (segment - task_.first_segment) * task_.segment_stride +
           query * partial_floats_;
  }

  void AttendTo(const Stretch& stretch, Range readers, const TileFinder& finder, Lookahead& ahead) {
    const int32_t index = stretch.segment;
    for (int64_t i = readers.first; task_.partials && i < readers.end; ++i) {
      NormalizerOf(PartialOf(index, i), padded_dim_) = kNoScores;
    }
    if (stretch.range.empty()) return;
    const bool many = readers.end - readers.first > kFewRows;
    Segment segment(finder, stretch, many, ahead, scratch_);
    if (segment.all_holes()) return;
    ForEachTile(readers.first, readers.end, [&](auto rows, int64_t first) HWY_ATTR {
      constexpr int kRows = decltype(rows)::value;
      constexpr int kFew = std::min(kRows, kFewRows);
      AttendWithTile(segment, index,
                     {first, kRows, MultiplyPairs<kRows>, ScoreMeans<kRows>, ScoreDirectly<kFew>,
                      SumDirectly<kFew>});
    });
  }

  HWY_NOINLINE void AttendWithTile(Segment& segment, int32_t index, const QueryTile& tile) {
    const Range range = Visible(index, tile.first, tile.rows);
    if (range.empty()) return;
    const Range tiles{range.first_tile() * kTileTokens, range.end_tile() * kTileTokens};
    float* partials = task_.partials ? PartialOf(index, tile.first) : scratch_.fresh;
    segment.Score(tile, tiles);
    FinishScores(segment, index, tile, tiles, partials);
    Weigh(segment, tile, tiles, partials);
    segment.SumValues(tile, tiles, partials);
    if (!task_.partials) MergeIn(partials, tile.first, tile.rows);
  }

  // `range` is whole tiles, here and below.
  std::span<float> ScoresOf(int64_t row, Range range) const {
    return std::span(scratch_.scores + row * kScoreStride + range.first, range.end - range.first);
  }

  // Turns integer sums into scores, and notes each query's highest in its partial.
  HWY_NOINLINE void FinishScores(const Segment& segment, int32_t index, const QueryTile& tile,
                                 Range range, float* partials) const {
    const PagedLayer& layer = attention_.layer;
    const bool biased = HasTurningMeans(layer);
    float biases[kTileRows * kSegmentTiles];
    if (biased) {
      tile.score_means(
          scratch_.mean_terms + tile.first * layer.key_dim,
          layer.transform.cos_sin + CosSinIndex(layer.key_dim, index * kSegmentTokens, 0),
          layer.key_dim, biases);
    }
    const bool plain =
        attention_.soft_cap == 0 && attention_.max_alibi_bias <= 0 && !segment.has_holes();
    const float* key_units = segment.key_units() + range.first;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t query = tile.first + row;
      const std::span<float> scores = ScoresOf(row, range);
      const float* bias = biases + row * kSegmentTiles + range.first_tile();
      float highest = biased ? ScaleScores<true>(scores, queries_[query].unit, key_units, bias)
                             : ScaleScores<false>(scores, queries_[query].unit, key_units, bias);
      if (!plain || Visible(index, query, 1) != range) {
        Adjust(segment, index, query, range, scores.data() - range.first);
        highest = HighestOf(scores);
      }
      NormalizerOf(partials + row * partial_floats_, padded_dim_).max = highest;
    }
  }

  // Turns scores into rounded weights. Each pass takes all rows, so that none waits for its own.
  HWY_NOINLINE void Weigh(const Segment& segment, const QueryTile& tile, Range range,
                          float* partials) const {
    float factors[kTileRows];
    for (int64_t row = 0; row < tile.rows; ++row) {
      Normalizer& normalizer = NormalizerOf(partials + row * partial_floats_, padded_dim_);
      factors[row] = WeighScores(ScoresOf(row, range), segment.value_units() + range.first,
                                 kWeightNorm, normalizer);
      // Maxima may drop a NaN, and a query or a score that is not finite must not look sound.
      if (std::isnan(queries_[tile.first + row].unit) || std::isinf(normalizer.max)) {
        normalizer.sum = NAN;
      }
    }
    for (int64_t row = 0; row < tile.rows; ++row) {
      const std::span<float> weights = ScoresOf(row, range);
      RoundToPairs(weights.data(), weights.size(), factors[row],
                   scratch_.weights + row * kRowStride + range.first / 2);
    }
  }

  // Caps, biases and masks one query's scores.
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

  // A sink is a first partial with no value, so it needs no case of its own in merging.
  Normalizer SinkOf(int32_t query) const {
    return attention_.sinks ? Normalizer{attention_.sinks[queries_[query].head] * kLog2E, 1}
                            : Normalizer{kMasked, 0};
  }

  void StartMerging() {
    std::fill_n(scratch_.merged, task_.queries * partial_floats_, 0.0F);
    for (int32_t i = 0; i < task_.queries; ++i) {
      NormalizerOf(scratch_.merged + i * partial_floats_, padded_dim_) = SinkOf(i);
    }
  }

  HWY_NOINLINE void MergeIn(float* partials, int64_t first, int64_t count) {
    MergePartials(partials, scratch_.merged + first * partial_floats_, count, partial_floats_,
                  padded_dim_);
  }

  void WriteOutputs() {
    const HeadTransform transform(attention_.layer, KvSide::kValues, task_.kv_head);
    for (int32_t i = 0; i < task_.queries; ++i) {
      float* merged = scratch_.merged + i * partial_floats_;
      const Normalizer total = NormalizerOf(merged, padded_dim_);
      float* output = attention_.outputs.at(queries_[i].row, queries_[i].head);
      PrefetchAhead(attention_.outputs, attention_.layer.value_dim, i);
      if (IsQuantised(attention_.layer, KvSide::kValues)) {
        // The values' mean counts only for the weight that the sink did not take.
        const float weight = attention_.sinks ? 1 - Exp2(SinkOf(i).max - total.max) / total.sum : 1;
        transform.Restore(merged, 1 / total.sum, weight, output);
      } else {
        ScaleRow(merged, attention_.layer.value_dim, 1 / total.sum, output);
      }
    }
  }

  const Attention& attention_;
  const ThreadScratch& scratch_;
  AttentionTask task_;
  int64_t padded_dim_;
  int64_t partial_floats_;
  Query queries_[kTaskQueries];
};

// About what a task reads first.
Stretch FirstStretch(const Attention& attention, const AttentionTask& task) {
  const PagedSequence& sequence = task.sequences.front();
  const int32_t start = task.first_segment * kSegmentTokens;
  const Range visible{attention.span.FirstVisible(sequence.first_position) - start,
                      sequence.first_position + sequence.tokens - start};
  return {sequence.pages, task.kv_head, task.first_segment, visible.Within({0, kSegmentTokens})};
}

void RunAttention(const Attention& attention, std::span<std::byte> scratch, Team& team) {
  const AttentionPlan plan(attention, scratch, team.threads());
  const TileFinder finder(attention.layer);
  team.Run(plan.tasks(), plan.sharing(), [&](Worker& worker) HWY_ATTR {
    AttentionPlan own = plan;
    const ThreadScratch own_scratch = plan.ScratchOf(worker.index());
    Lookahead ahead(finder);
    // A thread takes its next task early, to prefetch for it, unless another may be left without.
    const bool takes_early =
        plan.sharing() == Sharing::kNear && plan.tasks() >= 2L * team.threads();
    for (std::optional<int64_t> index = worker.Next(); index;) {
      TaskRunner(attention, own_scratch, own.Task(*index)).Attend(finder, ahead, [&]() HWY_ATTR {
        if (!takes_early) return Stretch();
        index = worker.Next();
        return index ? FirstStretch(attention, own.Task(*index)) : Stretch();
      });
      if (!takes_early) index = worker.Next();
    }
  });
  const int64_t runs = plan.merge_runs();
  team.Run(runs, Sharing::kNear, [&](Worker& worker) HWY_ATTR {
    AttentionPlan own = plan;
    const ThreadScratch own_scratch = plan.ScratchOf(worker.index());
    while (const auto run = worker.Next()) {
      for (int64_t i = plan.merges() * *run / runs; i < plan.merges() * (*run + 1) / runs; ++i) {
        TaskRunner(attention, own_scratch, own.Merge(i)).Merge();
      }
    }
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
