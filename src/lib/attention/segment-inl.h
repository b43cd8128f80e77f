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
#include <utility>

#include "lib/attention/attention_plan.h"
#include "lib/attention/direct-inl.h"
#include "lib/attention/kv_transform.h"
#include "lib/attention/lookahead.h"
#include "lib/attention/page_tile.h"
#include "lib/attention/pairs-inl.h"
#include "lib/attention/tile-inl.h"
#include "lib/attention/unpack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

static_assert(kTileTokens == kTileWidth && kTileQueries % kTileRows == 0 &&
              kFewestTaskQueries % kTileQueries == 0);
static_assert(kSegmentTiles == kCosSinTiles && kCosSinTiles == kTileWidth);

// A few neighbouring queries of a task, and the loops that are made for as many.
struct QueryTile {
  int64_t first;
  int64_t rows;
  void (*multiply)(const PairProduct& product, const Prefetches& prefetches);
  void (*score_means)(const float* mean_terms, const float* cos_sin, int64_t dim, float* biases);
  // For up to kFewRows.
  void (*score_directly)(const DirectProduct& product, const Prefetches& prefetches,
                         TileMagnitudes& largest);
  void (*sum_directly)(const DirectProduct& product, const Prefetches& prefetches);
};

inline constexpr int kFewRows = std::min(kTileRows, kFewQueries);

// biases[row][tile] = the query's product with the tile's mean key.
template <int kRows>
HWY_NOINLINE void ScoreMeans(const float* mean_terms, const float* cos_sin, int64_t dim,
                             float* biases) {
  Tile<kRows> sums;
  HWY_UNROLL(2)
  for (int64_t step = 0; step < dim; ++step) {
    sums.Step(mean_terms + step, dim, cos_sin + step * kCosSinTiles);
  }
  sums.Store(biases, kSegmentTiles);
}

class Segment {
 public:
  // The stretch is not empty, and all of it that is not in a hole is written. For `many` tiles of
  // queries it is rounded at once. For one, it is rounded as it is scored, which keeps the keys in
  // the first-level cache and memory busy; or in registers, if it can be read directly.
  Segment(const TileFinder& finder, const Stretch& stretch, bool many, Lookahead& ahead,
          const ThreadScratch& scratch)
      : finder_(finder),
        layer_(finder.layer()),
        scratch_(scratch),
        ahead_(ahead),
        key_dim_(PaddedKeyDim(layer_)),
        value_dim_(PaddedValueDim(layer_)),
        key_stride_(ahead.StrideFor(key_dim_ / kTilePairs)),
        value_stride_(ahead.StrideFor(value_dim_ / kTilePairs)),
        start_(stretch.segment * kSegmentTokens),
        range_(stretch.range),
        many_(many),
        direct_(!many && CanReadDirectly(layer_)) {
    for (int64_t tile = range_.first_tile(); tile < range_.end_tile(); ++tile) {
      stored_[tile] = finder.Find(stretch, tile);
      if (stored_[tile] == nullptr) {
        ++holes_;
        std::fill_n(key_units_ + tile * kTileTokens, kTileTokens, 0.0F);
        std::fill_n(value_units_ + tile * kTileTokens, kTileTokens, 0.0F);
      }
      if (many) Load(tile, tile);
    }
  }

  bool has_holes() const { return holes_ > 0; }
  bool all_holes() const { return holes_ == range_.end_tile() - range_.first_tile(); }

  // [position] What an integer is worth. Known once the position is scored.
  const float* key_units() const { return key_units_; }
  const float* value_units() const { return value_units_; }

  // Fills whole tiles of the scratch's scores with integer sums. Those of holes and unwritten
  // positions are arbitrary.
  HWY_NOINLINE void Score(const QueryTile& queries, Range range) {
    if (direct_) return ScoreDirectly(queries, range);
    const int64_t steps = key_dim_ / 2;
    const int64_t end = range.end_tile();
    const int64_t group = many_ ? kSegmentTiles : kKeyGroupTiles;
    for (int64_t first = range.first_tile(); first < end; first += group) {
      const int64_t tiles = std::min(end - first, group);
      for (int64_t i = 0; !many_ && i < tiles; ++i) Load(first + i, i);
      const Pair* left = scratch_.queries + queries.first * kRowStride;
      const Pair* right = scratch_.keys + (many_ ? first : 0) * steps * kTileTokens;
      for (int64_t step = 0; step < steps; step += kRowPairs, left += kQueryPartPairs) {
        Multiply(queries, {left, right + step * kTileTokens, steps * kTileTokens, tiles,
                           std::min(steps - step, kRowPairs), scratch_.scores + first * kTileTokens,
                           kScoreStride, step > 0});
      }
    }
  }

  // Sets one query's scores to `masked` wherever there is no page.
  void MaskHoles(Range range, float masked, float* scores) const {
    for (int64_t tile = range.first_tile(); has_holes() && tile < range.end_tile(); ++tile) {
      if (stored_[tile] == nullptr) std::fill_n(scores + tile * kTileTokens, kTileTokens, masked);
    }
  }

  // partials[row] = sum of weights[row][position] * values[position], over whole tiles. A weight of
  // 0 adds nothing, whatever bytes stand for its value.
  HWY_NOINLINE void SumValues(const QueryTile& queries, Range range, float* partials) {
    if (direct_) return SumDirectly(queries, range, partials);
    const int64_t end = range.end_tile();
    const int64_t group = many_ ? kSegmentTiles : kValueGroupTiles;
    for (int64_t first = range.first_tile(); first < end; first += group) {
      Multiply(queries, {scratch_.weights + first * kTilePairs,
                         scratch_.values + first * kTilePairs * kTileWidth, kValueTilePairs,
                         value_dim_ / kTileWidth, std::min(end - first, group) * kTilePairs,
                         partials, PartialFloats(layer_), first > range.first_tile()});
    }
  }

 private:
  // For one tile of queries, a product takes this many tiles of tokens.
  static constexpr int64_t kValueGroupTiles = 4;
  static constexpr int64_t kKeyGroupTiles = kLanes == 16 ? 4 : 2;

  // Many tiles of queries leave time to fetch all that follows.
  HWY_INLINE void Multiply(const QueryTile& queries, const PairProduct& product) {
    const int64_t stride = ahead_.StrideFor(product.tiles * product.steps / kTilePairs);
    queries.multiply(product, ahead_.Take(stride, many_ ? kSegmentTiles : Lookahead::kLeadTiles));
  }

  // Finds what each token's integers are worth, and the factors that round its halves.
  template <KvSide kSide>
  HWY_INLINE void Measure(const std::byte* tile, const TilePart& part, const Elements& elements,
                          float* units, float* factors) const {
    constexpr bool kKeys = kSide == KvSide::kKeys;
    Exponents exponents;
    if (part.type != KvType::kF16) {
      std::ranges::fill(exponents, kUnpackedFp8Exponent);
    } else if (kKeys) {
      FindKeyExponents(elements.halves(), key_dim_, exponents);
    } else {
      FindValueExponents(elements.halves(), value_dim_, exponents);
    }
    const auto* scales = reinterpret_cast<const hwy::bfloat16_t*>(tile + part.scales_offset);
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kTileTokens; i += kLanes) {
      const Floats factor = FactorsOf(exponents + i, kKeys ? kKeyBits : kValueBits);
      hn::StoreU(factor, kFloats, factors + i);
      Floats unit = InverseOfPowers(factor);
      if (part.type == KvType::kFp8) unit = hn::Mul(unit, hn::Set(kFloats, kUnpackedFp8Unit));
      if (!elements.are_halves) unit = hn::Set(kFloats, kKeys ? 1 : 1.0F / (1 << kValueCodeShift));
      if (part.type != KvType::kF16) unit = hn::Mul(unit, LoadAsFloats(scales + i));
      hn::StoreU(unit, kFloats, units + i);
    }
  }

  // Rounds a tile into the scratch, where its keys take the place of tile `slot`.
  HWY_NOINLINE void Load(int64_t tile, int64_t slot) {
    const std::byte* stored = stored_[tile];
    if (stored == nullptr) return;
    const int64_t first = tile * kTileTokens;
    const TileFinder::Form& form = finder_.FormAt(start_ + first);
    ahead_.CountTileRead();
    float factors[kTileTokens];

    const Elements keys = UnpackKeys(layer_, stored, form.keys, scratch_);
    Measure<KvSide::kKeys>(stored, form.keys, keys, key_units_ + first, factors);
    keys.Visit([&](const auto* from) HWY_ATTR {
      RoundKeys(from, key_dim_, factors, scratch_.keys + slot * kTilePairs * key_dim_,
                ahead_.Take(key_stride_), stored + form.values.codes_offset);
    });

    const Elements values = UnpackValues(layer_, stored, form.values, scratch_);
    Measure<KvSide::kValues>(stored, form.values, values, value_units_ + first, factors);
    values.Visit([&](const auto* from) HWY_ATTR {
      RoundValues(from, value_dim_, factors, scratch_.values + tile * kTilePairs * kTileWidth,
                  ahead_.Take(value_stride_), ahead_.Upcoming());
    });
    ClearUnwritten(first);
  }

  // In the tile that starts at `first`. An unwritten scale may be NaN, which a weight of 0 would
  // not cancel.
  HWY_INLINE void ClearUnwritten(int64_t first) {
    for (int64_t i = first; i < range_.first; ++i) value_units_[i] = 0;
    for (int64_t i = range_.end; i < first + kTileTokens; ++i) value_units_[i] = 0;
  }

  // The first tile from `tile` on that is no hole, or the range's end.
  int64_t SkipHoles(int64_t tile, Range range) const {
    while (tile < range.end_tile() && stored_[tile] == nullptr) ++tile;
    return tile;
  }

  const Half* KeysOf(int64_t tile) const { return reinterpret_cast<const Half*>(stored_[tile]); }
  const Half* ValuesOf(int64_t tile) const { return KeysOf(tile) + key_dim_ * kTileTokens; }

  HWY_INLINE void ScoreDirectly(const QueryTile& queries, Range range) {
    const int64_t end = range.end_tile();
    int64_t tile = SkipHoles(range.first_tile(), range);
    if (tile == end) return;
    TileMagnitudes largest;
    FindKeyExponents(KeysOf(tile), key_dim_, largest.key_exponents);
    while (tile < end) {
      const int64_t next = SkipHoles(tile + 1, range);
      const int64_t first = tile * kTileTokens;
      ahead_.CatchUp(kFetchedTiles + 1);  // It reads the next tile's keys too.
      ahead_.CountTileRead();
      float factors[kTileTokens];
      StoreFactors(largest.key_exponents, kKeyBits, factors, key_units_ + first);
      queries.score_directly(
          {scratch_.queries + queries.first * kRowStride, KeysOf(tile), key_dim_, factors,
           scratch_.scores + first, kScoreStride, KeysOf(next < end ? next : tile)},
          ahead_.TakePaced(stored_[tile]), largest);
      Exponents exponents;
      FindValueExponents(largest.values, kTileWidth, exponents);
      StoreFactors(exponents, kValueBits, value_factors_ + first, value_units_ + first);
      ClearUnwritten(first);
      tile = next;
    }
  }

  HWY_INLINE void SumDirectly(const QueryTile& queries, Range range, float* partials) {
    const int64_t stride = PartialFloats(layer_);
    for (int64_t row = 0; row < queries.rows; ++row) {
      std::fill_n(partials + row * stride, value_dim_, 0.0F);  // Which is the integer 0 too.
    }
    const int64_t end = range.end_tile();
    for (int64_t tile = SkipHoles(range.first_tile(), range); tile < end;) {
      const int64_t next = SkipHoles(tile + 1, range);
      queries.sum_directly(
          {scratch_.weights + tile * kTilePairs, ValuesOf(tile), value_dim_,
           value_factors_ + tile * kTileTokens, partials, stride,
           next < end ? ValuesOf(next) : reinterpret_cast<const Half*>(ahead_.Upcoming())},
          ahead_.TakePaced(stored_[tile]));
      tile = next;
    }
  }

  const TileFinder& finder_;
  const PagedLayer& layer_;
  const ThreadScratch& scratch_;
  Lookahead& ahead_;
  int64_t key_dim_;  // Both are padded.
  int64_t value_dim_;
  int64_t key_stride_;  // Of the prefetches while a tile is rounded.
  int64_t value_stride_;
  int32_t start_;
  Range range_;
  bool many_;
  bool direct_;
  int64_t holes_ = 0;
  const std::byte* stored_[kSegmentTiles];  // Null for a hole.
  alignas(64) float key_units_[kSegmentTokens];
  alignas(64) float value_units_[kSegmentTokens];
  alignas(64) float value_factors_[kSegmentTokens];  // Only if `direct_`.
};

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
