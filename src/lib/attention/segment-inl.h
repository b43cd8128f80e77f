// The keys and values of one KV head in one segment, and their two products with a tile of queries.
// Compiled once for each instruction set. Positions here count from the segment's start.
#if defined(KVKEEP_KERNELS_SEGMENT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_SEGMENT_INL_H
#undef KVKEEP_KERNELS_SEGMENT_INL_H
#else
#define KVKEEP_KERNELS_SEGMENT_INL_H
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "lib/attention/attention_plan.h"
#include "lib/attention/kv_transform.h"
#include "lib/attention/page_tile.h"
#include "lib/attention/tile-inl.h"
#include "lib/attention/unpack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

inline constexpr int64_t kSegmentTiles = kSegmentTokens / kTileTokens;

static_assert(kTileTokens == kTileWidth && kTaskQueries % kTileRows == 0);
static_assert(kSegmentTiles == kCosSinTiles && kCosSinTiles == kTileWidth);

// Finds the tiles of one KV head in a sequence's pages, with the arithmetic done once.
class HeadTiles {
 public:
  // Offsets count from the tile's start.
  struct Form {
    TilePart keys;
    TilePart values;
    int64_t offset_bytes;  // Of the head's first tile in its block.
    int64_t bytes;
  };

  HeadTiles(const PagedLayer& layer, int32_t kv_head)
      : layer_(layer), first_(FormOf(kv_head, 0)), later_(FormOf(kv_head, layer.block_tokens)) {}

  const PagedLayer& layer() const { return layer_; }
  const Form& FormAt(int32_t position) const {
    return position < layer_.block_tokens ? first_ : later_;
  }

  // Null for a hole.
  const std::byte* TileAt(std::span<std::byte* const> pages, int32_t position) const {
    const std::byte* page = PageAt(layer_, pages, position);
    if (page == nullptr) return nullptr;
    const Form& form = FormAt(position);
    return page + form.offset_bytes +
           (position & (layer_.block_tokens - 1)) / kTileTokens * form.bytes;
  }

 private:
  Form FormOf(int32_t kv_head, int32_t position) const {
    Form form{.keys = PartOf(layer_, KvSide::kKeys, kv_head, position),
              .values = PartOf(layer_, KvSide::kValues, kv_head, position),
              .offset_bytes = form.keys.codes_offset};
    for (TilePart* part : {&form.keys, &form.values}) {
      part->codes_offset -= form.offset_bytes;
      part->scales_offset -= form.offset_bytes;
    }
    form.bytes =
        form.values.codes_offset + kTileTokens * CodeBytes(form.values.type, layer_.value_dim);
    return form;
  }

  const PagedLayer& layer_;
  Form first_;
  Form later_;
};

class Segment {
 public:
  // `range` is not empty, and all of it that is not in a hole is written. `goes_on` says that this
  // thread takes the next segment next.
  Segment(const HeadTiles& head, std::span<std::byte* const> pages, int32_t index, Range range,
          bool goes_on, const ThreadScratch& scratch)
      : layer_(head.layer()), start_(index * kSegmentTokens) {
    const std::byte* stored[kSegmentTiles] = {};
    const HeadTiles::Form* last_form = nullptr;
    for (int64_t tile = range.first_tile(); tile < range.end_tile(); ++tile) {
      stored[tile] = head.TileAt(pages, start_ + tile * kTileTokens);
      const HeadTiles::Form* form =
          stored[tile] ? &head.FormAt(start_ + tile * kTileTokens) : nullptr;
      if (form != nullptr && form != last_form) runs_[run_count_++] = range.InTile(tile);
      last_form = form;
      if (form == nullptr) continue;
      runs_[run_count_ - 1].end = range.InTile(tile).end;
      keys_[tile] = Unpack<KvSide::kKeys>(stored[tile], form->keys, layer_.key_dim,
                                          scratch.keys + tile * kTileTokens * layer_.key_dim);
      values_[tile] =
          UnpackValues(layer_, stored[tile], form->values, keys_[tile], range.InTile(tile),
                       scratch.values + tile * kTileTokens * PaddedValueDim(layer_));
    }
    PlanPrefetches(head, stored, goes_on ? pages : pages.first(0));
  }

  bool all_holes() const { return run_count_ == 0; }

  // Whether `range` surely has no hole.
  bool Covers(Range range) const {
    return std::ranges::any_of(runs(), [&](Range run) { return run.Within(range) == range; });
  }

  // Fills whole tiles of scores[row][position]. Those of unwritten positions are arbitrary.
  // `mean_terms` are the queries' MeanTerms, if HasTurningMeans.
  template <int kRows>
  HWY_NOINLINE void Score(const float* queries, const float* mean_terms, Range range,
                          float* scores) const {
    float biases[kRows * kSegmentTiles];  // [row][tile] The query's product with the mean key.
    const bool quantised = IsQuantised(layer_, KvSide::kKeys);
    if (quantised) {
      Tile<kRows> sums;
      if (HasTurningMeans(layer_)) {
        const float* cos_sin = layer_.transform.cos_sin + CosSinIndex(layer_.key_dim, start_, 0);
        sums.template Accumulate<1, kTileRows>(mean_terms, cos_sin, kCosSinTiles, layer_.key_dim,
                                               cos_sin);
      }
      sums.Store(biases, kSegmentTiles);
    }
    for (const Range& whole : runs()) {
      const Range run = whole.Within(range);
      if (run.empty()) continue;
      const auto score = keys_[run.first_tile()].halves ? &Segment::ScoreRun<kRows, Half>
                                                        : &Segment::ScoreRun<kRows, int8_t>;
      (this->*score)(queries, quantised ? biases : nullptr, run, scores);
    }
  }

  // Sets one query's scores to `masked` wherever there is no page.
  void MaskHoles(Range range, float masked, float* scores) const {
    int64_t first = range.first;
    for (const Range& run : runs()) {
      if (first < run.first) std::fill(scores + first, scores + run.first, masked);
      first = run.end;
    }
    if (first < range.end) std::fill(scores + first, scores + range.end, masked);
  }

  // partials[row] = sum of weights[row][position] * values[position]. Reads no value outside
  // `range`, and leaves the weights arbitrary.
  template <int kRows>
  HWY_NOINLINE void SumValues(float* weights, Range range, float* partials) const {
    for (int64_t i = 0; i < PaddedValueDim(layer_); i += kTileWidth) {
      Tile<kRows>().Store(partials + i, PartialFloats(layer_));
    }
    for (const Range& whole : runs()) {
      const Range run = whole.Within(range);
      if (run.empty()) continue;
      const Elements& first = values_[run.first_tile()];
      for (int64_t tile = run.first_tile(); first.scales && tile < run.end_tile(); ++tile) {
        Tile<kRows> scaled(weights + tile * kTileTokens, kScoreStride);
        scaled.Scale(values_[tile].Scales());
        scaled.Store(weights + tile * kTileTokens, kScoreStride);
      }
      const auto sum =
          first.halves ? &Segment::SumRun<kRows, Half> : &Segment::SumRun<kRows, int8_t>;
      (this->*sum)(weights, run, partials);
    }
  }

 private:
  static constexpr int64_t kLeadBytes = 8192;

  std::span<const Range> runs() const { return {runs_, run_count_}; }

  // Tiles lie a block apart, where no hardware prefetcher follows. They are read by halves, first
  // all keys and then all values, and the product with each half fetches a later one. What is
  // unpacked is read all at once, so there that is a whole segment later.
  void PlanPrefetches(const HeadTiles& head, const std::byte* const* stored,
                      std::span<std::byte* const> next_pages) {
    half_tile_bytes_ = head.FormAt(layer_.block_tokens).bytes / 2;
    const int64_t lead = ReadsInPlace(layer_)
                             ? std::clamp<int64_t>(kLeadBytes / half_tile_bytes_, 4, kSegmentTiles)
                             : 2 * kSegmentTiles;
    for (int64_t half = lead; half < 2 * kSegmentTiles + lead; ++half) {
      const int64_t tile = half % kSegmentTiles;
      const std::byte* start =
          half < 2 * kSegmentTiles
              ? stored[tile]
              : head.TileAt(next_pages, start_ + kSegmentTokens + tile * kTileTokens);
      ahead_[half - lead] = start == nullptr ? reinterpret_cast<const std::byte*>(this)
                                             : start + half / kSegmentTiles % 2 * half_tile_bytes_;
    }
  }

  template <int kRows, typename T>
  HWY_NOINLINE void ScoreRun(const float* queries, const float* biases, Range run,
                             float* scores) const {
    using Sums = WideTile<kRows>;
    const int64_t dim = layer_.key_dim;
    const int64_t ahead_stride = hwy::DivCeil(2 * half_tile_bytes_, dim);
    const int64_t end = run.end_tile();
    for (int64_t first = run.first_tile(); first < end; first += Sums::kTiles) {
      typename Sums::Pointers data;
      HWY_UNROLL(4)
      for (int i = 0; i < Sums::kTiles; ++i) {
        data[i] = keys_[std::min(first + i, end - 1)].data;  // Sums past the end are not used.
      }
      Sums sums;
      HWY_UNROLL(1)
      for (size_t i = 0; i < Sums::kTiles; ++i) {
        sums.template Accumulate<T, 1, kTileRows>(
            queries, data, kTileTokens, dim * i / Sums::kTiles, dim * (i + 1) / Sums::kTiles,
            ahead_[first + i], ahead_stride);
      }
      HWY_UNROLL(4)
      for (int i = 0; i < Sums::kTiles; ++i) {
        if (first + i >= end) break;
        Tile<kRows> tile = sums.Get(i);
        if (biases)
          tile.ScaleAndShift(keys_[first + i].Scales(), biases + first + i, kSegmentTiles);
        tile.Store(scores + (first + i) * kTileTokens, kScoreStride);
      }
    }
  }

  template <int kRows, typename T>
  HWY_NOINLINE void SumRun(const float* weights, Range run, float* partials) const {
    using Sums = WideTile<kRows>;
    const int64_t dim = PaddedValueDim(layer_);
    const int64_t stride = PartialFloats(layer_);
    const int64_t ahead_stride = hwy::DivCeil(2 * half_tile_bytes_, dim);
    for (int64_t first = 0; first < dim; first += Sums::kTiles * kTileWidth) {
      Sums sums;
      int64_t columns[Sums::kTiles];  // Those past the end repeat the last.
      HWY_UNROLL(4)
      for (int64_t i = 0; i < Sums::kTiles; ++i) {
        columns[i] = std::min(first + i * kTileWidth, dim - kTileWidth);
        sums.Set(i, Tile<kRows>(partials + columns[i], stride));
      }
      for (int64_t tile = run.first_tile(); tile < run.end_tile(); ++tile) {
        const int64_t start = tile * kTileTokens;
        const Range own = run.InTile(tile);
        typename Sums::Pointers data;
        HWY_UNROLL(4)
        for (int i = 0; i < Sums::kTiles; ++i)
          data[i] = values_[tile].data + columns[i] * sizeof(T);
        sums.template Accumulate<T, kScoreStride, 1>(
            weights + start, data, dim, own.first - start, own.end - start,
            ahead_[kSegmentTiles + tile] + (first >> 1) * ahead_stride, ahead_stride);
      }
      HWY_UNROLL(4)
      for (int i = 0; i < Sums::kTiles; ++i) sums.Get(i).Store(partials + columns[i], stride);
    }
  }

  const PagedLayer& layer_;
  int32_t start_;
  Range runs_[kSegmentTiles];  // Of neighbouring tiles in one form. Holes lie between them.
  size_t run_count_ = 0;
  Elements keys_[kSegmentTiles];
  Elements values_[kSegmentTiles];
  int64_t half_tile_bytes_ = 0;
  const std::byte* ahead_[2 * kSegmentTiles];  // [keys, then values][tile]
};

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
