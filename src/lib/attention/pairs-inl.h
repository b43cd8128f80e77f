// Attention's two products, in 16-bit integers, and the rounding of their operands. Compiled once
// for each instruction set.
//
// Each query, key and value is rounded by itself, as are one query's weights in one segment. Their
// scales keep every sum within 32 bits. So sums are exact, and the same in any order.
#if defined(KVKEEP_KERNELS_PAIRS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_PAIRS_INL_H
#undef KVKEEP_KERNELS_PAIRS_INL_H
#else
#define KVKEEP_KERNELS_PAIRS_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "lib/attention/attention_plan.h"
#include "lib/attention/lookahead.h"
#include "lib/attention/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// A key's integers are below 2^kKeyBits, and the magnitudes of a query's add up to at most
// kQueryTotal.
inline constexpr int kKeyBits = 14;
inline constexpr float kQueryTotal = 1 << (31 - kKeyBits);
// A value's are below 2^kValueBits. A segment's weights have this Euclidean norm, so they add up to
// at most 16 times as much, and 128 more from rounding.
inline constexpr int kValueBits = 12;
inline constexpr float kWeightNorm = 32750;
static_assert(kSegmentTokens == 256 && (16 * kWeightNorm + 128) * (1 << kValueBits) < 0x1p31);

// Adding this rounds to an integer, and leaves that in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

// The low 16 bits of each lane of both.
template <typename Tag, typename Vector>
HWY_INLINE auto PairUp(Tag /*tag*/, Vector low, Vector high) {
  const hn::RebindToSigned<Tag> ints;
  const hn::Repartition<int16_t, Tag> shorts;
  const auto raised = hn::ShiftLeft<16>(hn::BitCast(ints, high));
  return hn::BitCast(ints, hn::OddEven(hn::BitCast(shorts, raised), hn::BitCast(shorts, low)));
}

// Rounds `count` floats times `factor`, in whole tiles.
HWY_INLINE void RoundToPairs(const float* from, int64_t count, float factor, Pair* to) {
  const hn::CappedTag<float, kTilePairs> tag;
  const auto rounded = [&](int64_t i) HWY_ATTR {
    return hn::MulAdd(hn::LoadU(tag, from + i), hn::Set(tag, factor), hn::Set(tag, kRounder));
  };
  HWY_UNROLL(4)
  for (int64_t first = 0; first < count; first += kTileWidth, to += kTilePairs) {
    HWY_UNROLL(2)
    for (int64_t i = 0; i < kTilePairs; i += hn::MaxLanes(tag)) {
      hn::StoreU(PairUp(tag, rounded(first + i), rounded(first + i + kTilePairs)),
                 hn::RebindToSigned<decltype(tag)>(), to + i);
    }
  }
}

// `dim` is whole tiles, and `to` is as ThreadScratch::queries. Returns what an integer is worth, or
// NaN if the query is not finite.
HWY_INLINE float RoundQuery(const float* query, int64_t dim, Pair* to) {
  Floats largest = hn::Set(kFloats, 0x1p-50F);  // So that no score is subnormal.
  TileRow totals = TileRowOf(0x1p-50F);
  for (int64_t first = 0; first < dim; first += kTileWidth) {
    HWY_UNROLL(4)
    for (ptrdiff_t v = 0; v < kVectors; ++v) {
      const Floats magnitude = hn::Abs(hn::LoadU(kFloats, query + first + v * kLanes));
      largest = hn::Max(largest, magnitude);
      totals.vectors[v] = hn::Add(totals.vectors[v], magnitude);
    }
  }
  const float total = SumOf(totals);
  if (!(total <= std::numeric_limits<float>::max())) return std::numeric_limits<float>::quiet_NaN();
  const float unit = std::max(hn::GetLane(hn::MaxOfLanes(kFloats, largest)) / kWeightNorm,
                              total / (kQueryTotal - static_cast<float>(dim)));
  for (int64_t first = 0; first < dim; first += 2 * kRowPairs, to += kQueryPartPairs) {
    RoundToPairs(query + first, std::min(dim - first, 2 * kRowPairs), 1 / unit, to);
  }
  return unit;
}

// The exponent fields of a tile's tokens' largest magnitudes.
using Exponents = int16_t[kTileTokens];

using MagnitudeTag = hn::CappedTag<int16_t, kTileWidth>;
inline constexpr MagnitudeTag kMagnitudes;
inline constexpr int64_t kMagnitudeLanes = hn::MaxLanes(kMagnitudes);

// Halves without their signs are in the order of their bits.
HWY_INLINE hn::Vec<MagnitudeTag> LoadMagnitudes(const Half* from) {
  return hn::And(hn::LoadU(kMagnitudes, reinterpret_cast<const int16_t*>(from)),
                 hn::Set(kMagnitudes, 0x7FFF));
}

// Of halves [dim][token], where `dim` is whole tiles.
HWY_INLINE void FindKeyExponents(const Half* keys, int64_t dim, Exponents& exponents) {
  for (int64_t token = 0; token < kTileTokens; token += kMagnitudeLanes) {
    const Half* from = keys + token;
    auto early = hn::Zero(kMagnitudes);
    auto late = early;
    for (const Half* end = from + dim * kTileTokens; from < end;) {
      HWY_UNROLL(8)
      for (int i = 0; i < kTilePairs; ++i, from += 2 * kTileTokens) {
        early = hn::Max(early, LoadMagnitudes(from));
        late = hn::Max(late, LoadMagnitudes(from + kTileTokens));
      }
    }
    hn::StoreU(hn::ShiftRight<10>(hn::Max(early, late)), kMagnitudes, exponents + token);
  }
}

// Of halves [token][dim], where `dim` is whole tiles.
HWY_INLINE void FindValueExponents(const Half* values, int64_t dim, Exponents& exponents) {
  constexpr int kTokens = 8;  // The lanes that interleaving keeps together.
  for (int64_t first = 0; first < kTileTokens; first += kTokens) {
    hn::Vec<MagnitudeTag> largest[kTokens];
    HWY_UNROLL(8)
    for (auto& lanes : largest) lanes = hn::Zero(kMagnitudes);
    for (int64_t i = 0; i < dim; i += kMagnitudeLanes) {
      HWY_UNROLL(8)
      for (int token = 0; token < kTokens; ++token) {
        largest[token] =
            hn::Max(largest[token], LoadMagnitudes(values + (first + token) * dim + i));
      }
    }
    HWY_UNROLL(3)
    for (int half = kTokens / 2; half > 0; half /= 2) {
      HWY_UNROLL(4)
      for (int i = 0; i < half; ++i) {
        largest[i] = hn::Max(hn::InterleaveLower(kMagnitudes, largest[i], largest[i + half]),
                             hn::InterleaveUpper(kMagnitudes, largest[i], largest[i + half]));
      }
    }
    int16_t lanes[kMagnitudeLanes];
    hn::StoreU(hn::ShiftRight<10>(largest[0]), kMagnitudes, lanes);
    const hn::FixedTag<int16_t, kTokens> tag;
    hn::StoreU(hn::Max(hn::LoadU(tag, lanes), hn::LoadU(tag, lanes + kMagnitudeLanes - kTokens)),
               tag, exponents + first);
  }
}

// The powers of two that round halves with these exponents to `bits` bits.
HWY_INLINE Floats FactorsOf(const int16_t* exponents, int bits) {
  const auto fields = hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<int16_t, IntTag>(), exponents));
  return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::Sub(hn::Set(kInts, 127 + 14 + bits), fields)));
}

HWY_INLINE Floats InverseOfPowers(Floats powers) {
  return hn::BitCast(kFloats, hn::Sub(hn::Set(kInts, 254 << 23), hn::BitCast(kInts, powers)));
}

// int8 codes are integers already.
template <typename T>
HWY_INLINE auto LoadRounded(const T* from, Floats factors) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<int8_t, IntTag>(), from));
  } else {
    return hn::MulAdd(LoadAsFloats(from), factors, hn::Set(kFloats, kRounder));
  }
}

// The two below round a tile, whose `dim` is whole tiles. Meanwhile they take `dim / 8` steps of
// `prefetches`, and bring as many bytes as they read from `soon` on into the first-level cache.

// From [dim][token] to [pair of dimensions][token].
template <typename T>
HWY_NOINLINE void RoundKeys(const T* keys, int64_t dim, const float* factors, Pair* to,
                            const Prefetches& prefetches, const std::byte* soon) {
  Prefetches ahead = prefetches;
  TileRow lanes;
  HWY_UNROLL(4)
  for (ptrdiff_t v = 0; v < kVectors; ++v)
    lanes.vectors[v] = hn::LoadU(kFloats, factors + v * kLanes);
  for (const T* end = keys + dim * kTileTokens; keys < end; keys += kTilePairs * kTileTokens) {
    HWY_UNROLL(8)
    for (int pair = 0; pair < kTilePairs; ++pair, keys += kTileTokens, to += kTileTokens) {
      if (pair % 4 == 0) ahead.Step();
      hwy::Prefetch(std::exchange(soon, soon + sizeof(T) * 2 * kTileWidth));
      HWY_UNROLL(4)
      for (ptrdiff_t v = 0; v < kVectors; ++v) {
        const T* low = keys + v * kLanes;
        hn::StoreU(PairUp(kInts, LoadRounded(low, lanes.vectors[v]),
                          LoadRounded(low + kTilePairs * kTileTokens, lanes.vectors[v])),
                   kInts, to + v * kLanes);
      }
    }
  }
}

// int8 codes are raised to kValueBits, or weights beside theirs would lose bits.
inline constexpr int kValueCodeShift = kValueBits - 7;

// From [token][dim] to eight steps of ThreadScratch::values.
template <typename T>
HWY_NOINLINE void RoundValues(const T* values, int64_t dim, const float* factors, Pair* to,
                              const Prefetches& prefetches, const std::byte* soon) {
  Prefetches ahead = prefetches;
  constexpr int kPairs = 4;  // Their factors stay in registers.
  for (int64_t first = 0; first < kTilePairs; first += kPairs) {
    Floats early[kPairs];
    Floats late[kPairs];
    HWY_UNROLL(4)
    for (int i = 0; i < kPairs; ++i) {
      early[i] = hn::Set(kFloats, factors[first + i]);
      late[i] = hn::Set(kFloats, factors[first + i + kTilePairs]);
    }
    Pair* column = to + first * kTileWidth;
    for (int64_t d = 0; d < dim; d += kTileWidth, column += kValueTilePairs) {
      ahead.Step();
      HWY_UNROLL(4)
      for (int64_t i = 0; i < kPairs; ++i) {
        hwy::Prefetch(std::exchange(soon, soon + sizeof(T) * 2 * kTileWidth));
        HWY_UNROLL(4)
        for (ptrdiff_t v = 0; v < kVectors; ++v) {
          const T* low = values + (first + i) * dim + d + v * kLanes;
          auto pairs = PairUp(kInts, LoadRounded(low, early[i]),
                              LoadRounded(low + kTilePairs * dim, late[i]));
          if constexpr (std::is_same_v<T, int8_t>) {
            const hn::Repartition<uint16_t, IntTag> shorts;
            pairs = hn::BitCast(kInts, hn::ShiftLeft<kValueCodeShift>(hn::BitCast(shorts, pairs)));
          }
          hn::StoreU(pairs, kInts, column + i * kTileWidth + v * kLanes);
        }
      }
    }
  }
}

using PairTag = hn::Repartition<int16_t, IntTag>;

// In each lane, a sum of the products of pairs.
class PairSums {
 public:
  using Ints = hn::Vec<IntTag>;

#if HWY_ARCH_X86
  HWY_INLINE void Add(hn::Vec<PairTag> a, hn::Vec<PairTag> b) {
    Ints unused = hn::Zero(kInts);
    lanes_ =
        reinterpret_cast<Lanes>(hn::ReorderWidenMulAccumulate(kInts, a, b, Total(), unused).raw);
    asm volatile("" : "+v"(lanes_));  // As in InOrder.
  }
  HWY_INLINE Ints Total() const { return Ints{reinterpret_cast<decltype(Ints::raw)>(lanes_)}; }

 private:
  // Held as the intrinsics' own type, each sum would cost GCC a copy in every step.
  using Lanes [[gnu::vector_size(sizeof(Ints))]] = int32_t;
  Lanes lanes_ = {};
#else
  HWY_INLINE void Add(hn::Vec<PairTag> a, hn::Vec<PairTag> b) {
    lower_ = hn::ReorderWidenMulAccumulate(kInts, a, b, lower_, upper_);
  }
  HWY_INLINE Ints Total() const { return hn::RearrangeToOddPlusEven(lower_, upper_); }

 private:
  Ints lower_ = hn::Zero(kInts);
  Ints upper_ = hn::Zero(kInts);
#endif
};

// sums[row][tile * 16 + i] = the sum over steps of left[row][step] . right[tile][step][i].
struct PairProduct {
  const Pair* left;  // Rows lie kRowStride apart.
  const Pair* right;
  int64_t tile_stride;
  int64_t tiles;
  int64_t steps;  // A multiple of kTilePairs.
  float* sums;    // They are int32, in the place of the floats that will be made of them.
  int64_t sum_stride;
  bool adds;  // To the sums that are there.
};

// The sums of kRows rows with kColumns vectors of the right operand, in registers.
template <int kRows, int kColumns>
class PairTile {
 public:
  // Takes kTilePairs steps, and moves `columns` on.
  HWY_INLINE void Accumulate(const Pair* left, const Pair* (&columns)[kColumns]) {
    HWY_UNROLL(8)
    for (int64_t step = 0; step < kTilePairs; ++step) {
      hn::Vec<PairTag> right[kColumns];
      HWY_UNROLL(4)
      for (int c = 0; c < kColumns; ++c) {
        right[c] = InOrder(hn::BitCast(PairTag(), hn::LoadU(kInts, columns[c])));
        columns[c] += kTileWidth;
      }
      Add(left + step, right);
    }
  }

  // Takes one step.
  HWY_INLINE void Add(const Pair* left, const hn::Vec<PairTag> (&right)[kColumns]) {
    HWY_UNROLL(12)
    for (int row = 0; row < kRows; ++row) {
      const auto factor = hn::BitCast(PairTag(), hn::Set(kInts, left[row * kRowStride]));
      HWY_UNROLL(4)
      for (int c = 0; c < kColumns; ++c) sums_[row * kColumns + c].Add(factor, right[c]);
    }
  }

  HWY_INLINE void Store(float* to, int64_t stride, int64_t columns, bool adds) const {
    HWY_UNROLL(4)
    for (int64_t c = 0; c < kColumns; ++c) {
      if (c >= columns) break;
      float* lanes = to + c * kLanes;
      HWY_UNROLL(12)
      for (int64_t row = 0; row < kRows; ++row, lanes += stride) {
        auto sum = sums_[row * kColumns + c].Total();
        if (adds) sum = hn::Add(sum, hn::BitCast(kInts, hn::LoadU(kFloats, lanes)));
        hn::StoreU(hn::BitCast(kFloats, sum), kFloats, lanes);
      }
    }
  }

 private:
  PairSums sums_[kRows * kColumns];
};

// `prefetches` take a step for each tile and kTilePairs steps.
template <int kRows>
HWY_NOINLINE void MultiplyPairs(const PairProduct& product, const Prefetches& prefetches) {
  // With 16 lanes, few rows need more sums side by side to hide a multiply-add's latency.
  constexpr int kColumns = kLanes == 16 && kRows <= 6 ? 4 : 2;
  constexpr bool kRagged = kColumns > kVectors;
  const auto [left, right, tile_stride, tiles, steps, sums, sum_stride, adds] = product;
  Prefetches ahead = prefetches;
  const uint64_t vectors = tiles * kVectors;
  for (uint64_t first = 0; first < vectors; first += kColumns) {
    const Pair* columns[kColumns];  // Those past the end repeat the last.
    HWY_UNROLL(4)
    for (int c = 0; c < kColumns; ++c) {
      columns[c] = kRagged
                       ? right + std::min(first + c, vectors - 1) * tile_stride
                       : right + first / kVectors * tile_stride + (first % kVectors + c) * kLanes;
    }
    PairTile<kRows, kColumns> tile;
    HWY_UNROLL(1)
    for (int64_t step = 0; step < steps; step += kTilePairs) {
      HWY_UNROLL(4)
      for (int c = 0; c < kColumns; c += kVectors) ahead.Step();
      tile.Accumulate(left + step, columns);
    }
    tile.Store(sums + first * kLanes, sum_stride, kRagged ? vectors - first : kColumns, adds);
  }
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
