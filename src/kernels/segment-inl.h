// The keys and values of one KV head in one segment, and their two products with a tile of queries.
// Compiled once for each instruction set. Positions here count from the segment's start.
#if defined(KVKEEP_KERNELS_SEGMENT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_SEGMENT_INL_H
#undef KVKEEP_KERNELS_SEGMENT_INL_H
#else
#define KVKEEP_KERNELS_SEGMENT_INL_H
#endif

#include <algorithm>

#include "kernels/attention_plan.h"
#include "kernels/kv_transform.h"
#include "kernels/page_tile.h"
#include "kernels/tile-inl.h"
#include "kernels/unpack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

inline constexpr int64_t kSegmentTiles = kSegmentTokens / kTileTokens;

static_assert(kTileTokens == kTileWidth && kTaskQueries % kTileRows == 0);
static_assert(kSegmentTiles == kTurnTiles && kTurnTiles == kTileWidth);

// Positions [first, end).
struct Range {
  int64_t first;
  int64_t end;

  bool empty() const { return first >= end; }
  int64_t first_tile() const { return first / kTileTokens; }
  int64_t end_tile() const { return (end + kTileTokens - 1) / kTileTokens; }
  Range InTile(int64_t tile) const {
    return {std::max(first, tile * kTileTokens), std::min(end, (tile + 1) * kTileTokens)};
  }
};

class Segment {
 public:
  // `range` is not empty, and all of it that is not in a hole is written.
  Segment(const PagedLayer& layer, const AttentionTask& task, int32_t index, Range range,
          const ThreadScratch& scratch)
      : layer_(layer),
        unpacked_(scratch.unpacked),
        first_tile_(range.first_tile()),
        tiles_(range.end_tile() - first_tile_) {
    if (HasTurningMeans(layer)) {
      turns_ = layer.transform.turns + TurnIndex(layer.key_dim, index * kSegmentTokens, 0);
    }
    const bool in_place = !layer.value_in_key && layer.value_dim == PaddedValueDim(layer);
    for (int64_t i = 0; i < tiles_; ++i) {
      const int64_t first = (first_tile_ + i) * kTileTokens;
      const int64_t position = int64_t{index} * kSegmentTokens + first;
      const std::byte* page = PageAt(layer, task.sequence->pages, position);
      Elements& keys = reads_[i] = {};
      Elements& values = reads_[tiles_ + i] = {};
      if (page == nullptr) {
        ++holes_;
        continue;
      }
      keys = Locate(page, PartOf(layer, KvSide::kKeys, task.kv_head, position));
      if (i < kTilesAhead) PrefetchKeys(keys);
      values = layer.value_in_key
                   ? Unpack<KvSide::kKeys>(keys, layer.key_dim)
                   : Locate(page, PartOf(layer, KvSide::kValues, task.kv_head, position));
      if (in_place) continue;
      Half* staged = scratch.values + first * PaddedValueDim(layer);
      values = Stage(values, range.InTile(first_tile_ + i), staged);
    }
    // The next tile of queries starts over.
    for (int64_t i = 0; i < kTilesAhead; ++i) reads_[2 * tiles_ + i] = reads_[i];
  }

  bool all_holes() const { return holes_ == tiles_; }

  // Fills whole tiles of scores[row][position]. Those of unwritten positions are arbitrary.
  // `mean_terms` are the queries' MeanTerms, if HasTurningMeans.
  template <int kRows>
  HWY_NOINLINE void Score(const float* queries, const float* mean_terms, Range range,
                          float* scores) const {
    float biases[kRows * kSegmentTiles];
    if (IsQuantised(layer_, KvSide::kKeys)) {
      Tile<kRows> sums;
      if (turns_ != nullptr) {
        sums.template Accumulate<1, kTileRows>(mean_terms, turns_, kTurnTiles, layer_.key_dim,
                                               turns_);
      }
      sums.Store(biases, kSegmentTiles);
    }
    for (int64_t tile = range.first_tile(); tile < range.end_tile(); ++tile) {
      const Elements* stored = &reads_[tile - first_tile_];
      if (stored->data == nullptr) continue;
      hwy::Prefetch(stored[kTilesAhead].scales);
      const Elements keys = Unpack<KvSide::kKeys>(*stored, layer_.key_dim);
      Tile<kRows> sums;
      Visit(keys, stored[kTilesAhead].data, [&](const auto* data, const auto* ahead) HWY_ATTR {
        sums.template Accumulate<1, kTileRows>(queries, data, kTileTokens, layer_.key_dim, ahead);
      });
      if (IsQuantised(layer_, KvSide::kKeys)) {
        sums.ScaleAndShift(ScalesOf(keys), biases + tile, kSegmentTiles);
      }
      sums.Store(scores + tile * kTileTokens, kSegmentTokens);
    }
  }

  // Sets one query's scores to `masked` wherever there is no page.
  void MaskHoles(Range range, float masked, float* scores) const {
    for (int64_t tile = range.first_tile(); holes_ > 0 && tile < range.end_tile(); ++tile) {
      if (reads_[tile - first_tile_].data != nullptr) continue;
      std::fill_n(scores + tile * kTileTokens, kTileTokens, masked);
    }
  }

  // partials[row] = sum of weights[row][position] * values[position]. Reads no value outside
  // `range`, and leaves the weights arbitrary.
  template <int kRows>
  HWY_NOINLINE void SumValues(float* weights, Range range, float* partials) const {
    const int64_t dim = PaddedValueDim(layer_);
    const int64_t stride = PartialFloats(layer_);
    for (int row = 0; row < kRows; ++row) std::fill_n(partials + row * stride, dim, 0.0F);
    for (int64_t tile = range.first_tile(); tile < range.end_tile(); ++tile) {
      const Elements* stored = &reads_[tiles_ + tile - first_tile_];
      if (stored->data == nullptr) continue;
      const Elements values = Unpack<KvSide::kValues>(*stored, dim);
      if (values.scales != &kUnitScales[0]) {
        Tile<kRows> scaled(weights + tile * kTileTokens, kSegmentTokens);
        scaled.Scale(ScalesOf(values));
        scaled.Store(weights + tile * kTileTokens, kSegmentTokens);
      }
      const Range own = range.InTile(tile);
      Visit(values, stored[kTilesAhead].data, [&](const auto* data, const auto* ahead) HWY_ATTR {
        for (int64_t i = 0; i < dim; i += kTileWidth) {
          Tile<kRows> sums(partials + i, stride);
          sums.template Accumulate<kSegmentTokens, 1>(weights + own.first,
                                                      data + own.first % kTileTokens * dim + i, dim,
                                                      own.end - own.first, ahead + i * kTileTokens);
          sums.Store(partials + i, stride);
        }
      });
    }
  }

 private:
  // Tiles lie a block apart, where no hardware prefetcher follows.
  static constexpr int64_t kTilesAhead = 2;

  static constexpr auto kUnitScales = [] {
    std::array<ScaleBits, kTileTokens> scales{};
    scales.fill(0x3F80);
    return scales;
  }();

  // A tile's keys or values. An element is worth `unit` times its token's scale.
  struct Elements {
    const std::byte* data;  // Null for a hole.
    const ScaleBits* scales;
    float unit;
    KvType type;
  };

  static Elements Locate(const std::byte* page, const TilePart& part) {
    const auto* scales = reinterpret_cast<const ScaleBits*>(page + part.scales_offset);
    return {page + part.codes_offset, part.type == KvType::kF16 ? kUnitScales.data() : scales, 1,
            part.type};
  }

  static HWY_INLINE TileRow ScalesOf(const Elements& elements) {
    const auto* scales = reinterpret_cast<const hwy::bfloat16_t*>(elements.scales);
    TileRow row;
    HWY_UNROLL(4)
    for (ptrdiff_t v = 0; v < kVectors; ++v) {
      row.vectors[v] = hn::Mul(LoadAsFloats(scales + v * kLanes), hn::Set(kFloats, elements.unit));
    }
    return row;
  }

  // The same elements as 16-bit floats or int8. They last until the next call.
  template <KvSide kSide>
  HWY_INLINE Elements Unpack(const Elements& stored, int64_t dim) const {
    if (stored.type == KvType::kInt4) {
      UnpackInt4<kSide>(stored.data, kTileTokens * dim, unpacked_);
      return {unpacked_, stored.scales, 1, KvType::kInt8};
    }
    if (stored.type != KvType::kFp8) return stored;
    UnpackFp8(stored.data, kTileTokens * dim, unpacked_);
    return {unpacked_, stored.scales, kUnpackedFp8Unit, KvType::kF16};
  }

  // Calls `body` with both pointers, as those of unpacked elements' own type.
  template <typename Body>
  static HWY_INLINE void Visit(const Elements& elements, const std::byte* ahead, const Body& body) {
    if (ahead == nullptr) ahead = elements.data;
    if (elements.type == KvType::kF16) {
      body(reinterpret_cast<const Half*>(elements.data), reinterpret_cast<const Half*>(ahead));
    } else {
      body(reinterpret_cast<const int8_t*>(elements.data), reinterpret_cast<const int8_t*>(ahead));
    }
  }

  void PrefetchKeys(const Elements& keys) const {
    const int64_t bytes = kTileTokens * VectorBytes(keys.type, layer_.key_dim);
    for (int64_t i = 0; i < bytes; i += 64) hwy::Prefetch(keys.data + i);
  }

  // Copies values that are part of keys, or not whole tiles wide, to padded rows.
  Elements Stage(Elements source, Range range, Half* staged) const {
    const int64_t dim = PaddedValueDim(layer_);
    const KvSide side = layer_.value_in_key ? KvSide::kKeys : KvSide::kValues;
    Visit(source, nullptr, [&]<typename T>(const T* from, const T*) HWY_ATTR {
      for (int64_t position = range.first; position < range.end; ++position) {
        const int64_t token = position % kTileTokens;
        T* row = reinterpret_cast<T*>(staged) + token * dim;
        for (int32_t i = 0; i < layer_.value_dim; ++i) {
          row[i] = from[ElementIndex(side, layer_.value_dim, token, i)];
        }
        std::fill(row + layer_.value_dim, row + dim, T{});
      }
    });
    source.data = reinterpret_cast<const std::byte*>(staged);
    return source;
  }

  const PagedLayer& layer_;
  std::byte* unpacked_;
  const float* turns_ = nullptr;  // [key_dim][tile]
  int64_t first_tile_;
  int64_t tiles_;
  int64_t holes_ = 0;
  // In the order in which they are read: every tile's keys, then every tile's values.
  Elements reads_[kSegmentTiles * 2 + kTilesAhead];
};

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
