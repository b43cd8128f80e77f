// Attention's two products for a few queries, straight from one tile of halves: each key and value
// is rounded in registers, to the integers that pairs-inl.h would store. Compiled once for each
// instruction set.
#if defined(KVKEEP_KERNELS_DIRECT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_DIRECT_INL_H
#undef KVKEEP_KERNELS_DIRECT_INL_H
#else
#define KVKEEP_KERNELS_DIRECT_INL_H
#endif

#include <cstddef>
#include <cstdint>

#include "lib/attention/attention_plan.h"
#include "lib/attention/lookahead.h"
#include "lib/attention/pairs-inl.h"
#include "lib/attention/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// The loops below take this many steps for each of Prefetches.
inline constexpr int64_t kDirectSteps = kFetchedTiles;

inline bool CanReadDirectly(const PagedLayer& layer) {
  return layer.format.keys == KvType::kF16 && layer.format.values == KvType::kF16 &&
         !layer.value_in_key && layer.key_dim == layer.value_dim &&
         layer.key_dim % (kDirectSteps * kTileWidth) == 0 && layer.key_dim <= 2 * kRowPairs;
}

struct DirectProduct {
  const Pair* left;    // Rows lie kRowStride apart.
  const Half* halves;  // A tile's keys, which its values follow, or its values.
  int64_t dim;
  const float* factors;  // [token]
  float* sums;           // As in PairProduct.
  int64_t sum_stride;
  const Half* next;  // The `halves` of the next product.
};

// What scoring a tile finds out on the way.
struct TileMagnitudes {
  Exponents key_exponents;  // Of the next tile.
  // [token] 16 magnitudes, among which is the largest of this tile's value.
  alignas(64) Half values[kTileTokens * kTileWidth];
};

// Stores the factors that round halves with these exponents, and what an integer is then worth.
HWY_INLINE void StoreFactors(const Exponents& exponents, int bits, float* factors, float* units) {
  HWY_UNROLL(4)
  for (int64_t i = 0; i < kTileTokens; i += kLanes) {
    const Floats factor = FactorsOf(exponents + i, bits);
    hn::StoreU(factor, kFloats, factors + i);
    hn::StoreU(InverseOfPowers(factor), kFloats, units + i);
  }
}

// The largest magnitude so far in each of 16 places.
class LargestHalves {
 public:
  HWY_INLINE LargestHalves() {
    HWY_UNROLL(2)
    for (auto& lanes : vectors_) lanes = hn::Zero(kMagnitudes);
  }

  HWY_INLINE void Add(const Half* from) {
    HWY_UNROLL(2)
    for (int64_t v = 0; v < kCount; ++v) {
      vectors_[v] = InOrder(hn::Max(vectors_[v], LoadMagnitudes(from + v * kMagnitudeLanes)));
    }
  }

  template <int kShift>
  HWY_INLINE void Store(void* to) const {
    HWY_UNROLL(2)
    for (int64_t v = 0; v < kCount; ++v) {
      hn::StoreU(hn::ShiftRight<kShift>(vectors_[v]), kMagnitudes,
                 static_cast<int16_t*>(to) + v * kMagnitudeLanes);
    }
  }

 private:
  static constexpr int64_t kCount = kTileWidth / kMagnitudeLanes;

  hn::Vec<MagnitudeTag> vectors_[kCount];
};

// 16 sums for each of kRows rows, in registers.
template <int kRows>
class DirectTile {
 public:
  // Adds left[row] . (low[i], high[i]) to each sum i.
  HWY_INLINE void Add(const Pair* left, const Half* low, const TileRow& low_factors,
                      const Half* high, const TileRow& high_factors) {
    hn::Vec<PairTag> right[kVectors];
    HWY_UNROLL(4)
    for (ptrdiff_t v = 0; v < kVectors; ++v) {
      right[v] = InOrder(hn::BitCast(
          PairTag(), PairUp(kInts, LoadRounded(low + v * kLanes, low_factors.vectors[v]),
                            LoadRounded(high + v * kLanes, high_factors.vectors[v]))));
    }
    sums_.Add(left, right);
  }

  HWY_INLINE void Store(float* to, int64_t stride, bool adds) const {
    sums_.Store(to, stride, kVectors, adds);
  }

 private:
  PairTile<kRows, kVectors> sums_;
};

// Both read a line of halves in each step, and prefetch another. Memory sets their pace, so it must
// be an even one: a pass of its own for the magnitudes would wait for lines with nothing to do.

// sums[row][token] = left[row] . keys[token].
template <int kRows>
HWY_NOINLINE void ScoreDirectly(const DirectProduct& product, const Prefetches& prefetches,
                                TileMagnitudes& largest) {
  const int64_t dim = product.dim;
  Prefetches ahead = prefetches;
  TileRow factors;
  HWY_UNROLL(4)
  for (ptrdiff_t v = 0; v < kVectors; ++v) {
    factors.vectors[v] = hn::LoadU(kFloats, product.factors + v * kLanes);
  }
  const Half* next = product.next;
  const Half* values = product.halves + dim * kTileTokens;
  LargestHalves next_keys;
  DirectTile<kRows> tile;
  // A round takes one pair of each 16 dimensions of the keys, and two tokens' values.
  HWY_UNROLL(1)
  for (int64_t pair = 0; pair < kTilePairs; ++pair) {
    const Pair* left = product.left + pair;
    const Half* keys = product.halves + pair * kTileTokens;
    LargestHalves early;
    LargestHalves late;
    HWY_UNROLL(1)
    for (const Half* end = values + dim; values < end;) {
      HWY_UNROLL(4)
      for (int step = 0; step < kDirectSteps; ++step) {
        ahead.StepPaced(step);
        tile.Add(left, keys, factors, keys + kTilePairs * kTileTokens, factors);
        early.Add(values);
        late.Add(values + kTilePairs * dim);
        next_keys.Add(next);
        next_keys.Add(next + kTileTokens);
        left += kTilePairs;
        keys += kTileWidth * kTileTokens;
        values += kTileWidth;
        next += 2 * kTileTokens;
      }
    }
    early.Store<0>(largest.values + pair * kTileWidth);
    late.Store<0>(largest.values + (pair + kTilePairs) * kTileWidth);
  }
  next_keys.Store<10>(largest.key_exponents);
  tile.Store(product.sums, product.sum_stride, /*adds=*/false);
}

// sums[row][dimension] += left[row] . values[dimension].
template <int kRows>
HWY_NOINLINE void SumDirectly(const DirectProduct& product, const Prefetches& prefetches) {
  auto [left, values, dim, factors, sums, sum_stride, next] = product;
  Prefetches ahead = prefetches;
  HWY_UNROLL(1)
  for (int64_t d = 0; d < dim; d += kTileWidth) {
    DirectTile<kRows> tile;
    const Half* low = values + d;
    HWY_UNROLL(8)
    for (int pair = 0; pair < kTilePairs; ++pair, low += dim, next += ptrdiff_t{2} * kTileWidth) {
      ahead.StepPaced(pair % kDirectSteps);
      hwy::Prefetch(next);  // It is in the second-level cache, since its magnitudes were taken.
      asm("" : "+r"(low));  // Or GCC keeps each token's address, on the stack.
      tile.Add(left + pair, low, TileRowOf(factors[pair]), low + kTilePairs * dim,
               TileRowOf(factors[pair + kTilePairs]));
    }
    tile.Store(sums + d, sum_stride, /*adds=*/true);
  }
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
