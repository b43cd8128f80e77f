// The register tile that every product is made of, compiled once for each instruction set.
//
// A tile is a few rows of 16 outputs, and each output has a lane to itself. So its sum is built in
// the same order whatever the vector width, and whichever rows share its tile.
#if defined(KVKEEP_KERNELS_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_TILE_INL_H
#undef KVKEEP_KERNELS_TILE_INL_H
#else
#define KVKEEP_KERNELS_TILE_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr int kTileWidth = 16;
using FloatTag = hn::CappedTag<float, kTileWidth>;
using IntTag = hn::RebindToSigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloats;
inline constexpr IntTag kInts;
inline constexpr int kLanes = hn::MaxLanes(kFloats);
inline constexpr int kVectors = kTileWidth / kLanes;
// Highway 1.0 has no HWY_REGISTERS.
inline constexpr int kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;
// Sums get up to three quarters of the registers: 3 rows on SSE2, 6 on AVX2 and NEON, 12 on
// AVX-512.
inline constexpr int kTileRows = std::min(12, kRegisters * 3 / 4 / kVectors);

template <typename T>
HWY_INLINE Floats LoadAsFloats(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(kFloats, from);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<T, FloatTag>(), from)));
  } else {
    return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<T, FloatTag>(), from));
  }
}

// Keeps the steps that make such values in the order written. GCC's own order runs out of
// registers, or finishes one chain before it starts the next.
template <typename Vector>
HWY_INLINE Vector InOrder(Vector sum) {
#if HWY_ARCH_X86
  asm volatile("" : "+v"(sum.raw));
#endif
  return sum;
}

// Covers rows [first, end) with calls of `body(std::integral_constant<int, rows>, first_row)`. If
// `first` is a multiple of kTileRows, no call straddles another.
template <int kRows = kTileRows, typename Body>
HWY_INLINE void ForEachTile(int64_t first, int64_t end, const Body& body) {
  for (; first + kRows <= end; first += kRows) body(std::integral_constant<int, kRows>(), first);
  if constexpr (kRows > 1) ForEachTile<(kRows > 6 ? 6 : kRows - 1)>(first, end, body);
}

// A tile's left operand is stored [row / kTileRows][step][row % kTileRows], so that one pointer
// walks all its rows. This is the index of a row's first step.
HWY_INLINE int64_t InterleavedIndex(int64_t row, int64_t steps) {
  return row / kTileRows * kTileRows * steps + row % kTileRows;
}

// The same, for any `first`.
template <typename Body>
HWY_INLINE void ForEachTileFrom(int64_t first, int64_t end, const Body& body) {
  while (first < end) {
    const int64_t stop = std::min(end, (first / kTileRows + 1) * kTileRows);
    ForEachTile(first, stop, body);
    first = stop;
  }
}

template <int kBytes>
HWY_INLINE void PrefetchBytes(const void* start) {
  HWY_UNROLL(16)
  for (int i = 0; i < kBytes; i += 64) hwy::Prefetch(static_cast<const std::byte*>(start) + i);
}

struct TileRow {
  Floats vectors[kVectors];
};

template <typename Tag>
HWY_INLINE float FoldHalves(Tag tag, hn::Vec<Tag> lanes) {
  if constexpr (hn::MaxLanes(tag) == 1) {
    return hn::GetLane(lanes);
  } else {
    const hn::Half<Tag> half;
    return FoldHalves(half, hn::Add(hn::LowerHalf(half, lanes), hn::UpperHalf(half, lanes)));
  }
}

// Adds the upper half to the lower until one lane is left: the same order at every vector width.
HWY_INLINE float SumOf(TileRow row) {
  HWY_UNROLL(2)
  for (int half = kVectors / 2; half > 0; half /= 2) {
    HWY_UNROLL(2)
    for (int v = 0; v < half; ++v) row.vectors[v] = hn::Add(row.vectors[v], row.vectors[v + half]);
  }
  return FoldHalves(kFloats, row.vectors[0]);
}

template <int kRows>
class Tile {
 public:
  HWY_INLINE Tile() {
    HWY_UNROLL(24)
    for (Floats& sum : sums_) sum = hn::Zero(kFloats);
  }

  HWY_INLINE Tile(const float* from, int64_t row_stride) {
    HWY_UNROLL(24)
    for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
      sums_[i] = hn::LoadU(kFloats, from + i / kVectors * row_stride + i % kVectors * kLanes);
    }
  }

  HWY_INLINE void Store(float* to, int64_t row_stride) const {
    HWY_UNROLL(24)
    for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
      hn::StoreU(sums_[i], kFloats, to + i / kVectors * row_stride + i % kVectors * kLanes);
    }
  }

  HWY_INLINE Floats& operator[](int index) { return sums_[index]; }  // [row][vector]

  // tile[row][i] *= factors[i].
  HWY_INLINE void Scale(const TileRow& factors) {
    HWY_UNROLL(24)
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums_[i] = hn::Mul(sums_[i], factors.vectors[i % kVectors]);
    }
  }

  // tile[row][i] = tile[row][i] * factors[i] + shifts[row * shift_stride].
  HWY_INLINE void ScaleAndShift(const TileRow& factors, const float* shifts, int64_t shift_stride) {
    HWY_UNROLL(24)
    for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
      sums_[i] = hn::MulAdd(sums_[i], factors.vectors[i % kVectors],
                            hn::Set(kFloats, shifts[i / kVectors * shift_stride]));
    }
  }

  // For each step in turn: tile[row][i] += left[row][step] * right[step][i]. Meanwhile prefetches,
  // from `ahead` on, as many bytes as it reads of `right`.
  template <int kLeftRowStride, int kLeftStepStride, typename T>
  HWY_INLINE void Accumulate(const float* left, const T* right, int64_t right_stride, int64_t steps,
                             const T* ahead) {
    HWY_UNROLL(1)
    for (; steps >= 2; steps -= 2) {
      PrefetchBytes<sizeof(T) * kTileWidth * 2>(ahead);
      Step<kLeftRowStride>(left, right);
      Step<kLeftRowStride>(left + kLeftStepStride, right + right_stride);
      left += ptrdiff_t{2} * kLeftStepStride;
      right += 2 * right_stride;
      ahead += ptrdiff_t{2} * kTileWidth;
    }
    if (steps == 1) Step<kLeftRowStride>(left, right);
  }

 private:
  template <int kLeftRowStride, typename T>
  HWY_INLINE void Step(const float* left, const T* right) {
    Floats columns[kVectors];
    HWY_UNROLL(4)
    for (ptrdiff_t v = 0; v < kVectors; ++v) columns[v] = LoadAsFloats(right + v * kLanes);
    HWY_UNROLL(12)
    for (ptrdiff_t row = 0; row < kRows; ++row) {
      const Floats factor = hn::Set(kFloats, left[row * kLeftRowStride]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        sums_[row * kVectors + v] = hn::MulAdd(factor, columns[v], sums_[row * kVectors + v]);
      }
    }
  }

  Floats sums_[kRows * kVectors];
};

// A few tiles side by side, for attention's two products. They share their left operand, so that
// few rows still fill the registers.
template <int kRows>
class WideTile {
 public:
  static constexpr int kTiles =
      std::bit_floor<unsigned>(std::clamp(kRegisters * 3 / 4 / (kRows * kVectors), 1, 4));
  using Pointers = std::array<const std::byte*, kTiles>;

  HWY_INLINE WideTile() {
    HWY_UNROLL(24)
    for (Floats& sum : sums_) sum = hn::Zero(kFloats);
  }

  HWY_INLINE Tile<kRows> Get(int tile) const {
    Tile<kRows> copy;
    HWY_UNROLL(24)
    for (int i = 0; i < kTileSums; ++i) copy[i] = sums_[tile * kTileSums + i];
    return copy;
  }

  HWY_INLINE void Set(int tile, Tile<kRows> from) {
    HWY_UNROLL(24)
    for (int i = 0; i < kTileSums; ++i) sums_[tile * kTileSums + i] = from[i];
  }

  // For each step of [first, end) in turn: tile[t][row][i] += left[row][step] * right[t][step][i],
  // where `right` has elements of type T. Meanwhile prefetches from `ahead` on, in order:
  // `ahead_stride` bytes for each tile and pair of steps.
  template <typename T, int kLeftRowStride, int kLeftStepStride>
  HWY_INLINE void Accumulate(const float* left, const Pointers& right, int64_t right_stride,
                             int64_t first, int64_t end, const std::byte* ahead,
                             int64_t ahead_stride) {
    int64_t offset = first * right_stride;
    int64_t steps = end - first;
    left += first * kLeftStepStride;
    HWY_UNROLL(1)
    for (; steps >= 2; steps -= 2) {
      HWY_UNROLL(4)
      for (int i = 0; i < kTiles; ++i, ahead += ahead_stride)
        __builtin_prefetch(ahead, 0, kLocality);
      Step<T, kLeftRowStride>(left, right, offset);
      Step<T, kLeftRowStride>(left + kLeftStepStride, right, offset + right_stride);
      left += ptrdiff_t{2} * kLeftStepStride;
      offset += 2 * right_stride;
    }
    if (steps == 1) Step<T, kLeftRowStride>(left, right, offset);
  }

 private:
  // Few rows wait for memory, and more fetches can be on their way to the second-level cache. Many
  // rows find their tiles there, and want them in the first.
  static constexpr int kLocality = kRows == kTileRows ? 3 : 2;
  static constexpr int kTileSums = kRows * kVectors;
  static constexpr int kColumns = kTiles * kVectors;

  // Whichever operand is the smaller stays in registers.
  template <typename T, int kLeftRowStride>
  HWY_INLINE void Step(const float* left, const Pointers& right, int64_t offset) {
    constexpr bool kRowsStay = kRows < kColumns;
    constexpr int kStaying = std::min(kRows, kColumns);
    constexpr int kPassing = std::max(kRows, kColumns);
    const auto row = [&](ptrdiff_t i)
                         HWY_ATTR { return hn::Set(kFloats, left[i * kLeftRowStride]); };
    const auto column = [&](ptrdiff_t i) HWY_ATTR {
      return LoadAsFloats(reinterpret_cast<const T*>(right[i / kVectors]) + offset +
                          i % kVectors * kLanes);
    };
    Floats staying[kStaying];
    HWY_UNROLL(8)
    for (int i = 0; i < kStaying; ++i) staying[i] = kRowsStay ? row(i) : column(i);
    HWY_UNROLL(12)
    for (int j = 0; j < kPassing; ++j) {
      const Floats passing = kRowsStay ? column(j) : row(j);
      HWY_UNROLL(8)
      for (int i = 0; i < kStaying; ++i) {
        const int c = kRowsStay ? j : i;
        Floats& sum =
            sums_[c / kVectors * kTileSums + (kRowsStay ? i : j) * kVectors + c % kVectors];
        sum = hn::MulAdd(staying[i], passing, sum);
      }
    }
  }

  Floats sums_[kTiles * kTileSums];
};

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
