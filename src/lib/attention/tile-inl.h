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

// Covers rows [first, end) with calls of `body(std::integral_constant<int, rows>, first_row)`.
template <int kRows = kTileRows, typename Body>
HWY_INLINE void ForEachTile(int64_t first, int64_t end, const Body& body) {
  for (; first + kRows <= end; first += kRows) body(std::integral_constant<int, kRows>(), first);
  if constexpr (kRows > 1) ForEachTile<(kRows > 6 ? 6 : kRows - 1)>(first, end, body);
}

template <int kBytes>
HWY_INLINE void PrefetchBytes(const void* start) {
  HWY_UNROLL(16)
  for (int i = 0; i < kBytes; i += 64) hwy::Prefetch(static_cast<const std::byte*>(start) + i);
}

struct TileRow {
  Floats vectors[kVectors];
};

HWY_INLINE TileRow TileRowOf(float value) {
  TileRow row;
  HWY_UNROLL(4)
  for (Floats& lanes : row.vectors) lanes = hn::Set(kFloats, value);
  return row;
}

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

  // For each step in turn: tile[row][i] += left[row][step] * right[step][i]. Meanwhile prefetches,
  // from `ahead` on, as many bytes as it reads of `right`.
  template <int kLeftRowStride, int kLeftStepStride, typename T>
  HWY_INLINE void Accumulate(const float* left, const T* right, int64_t right_stride, int64_t steps,
                             const T* ahead) {
    HWY_UNROLL(1)
    for (; steps >= 2; steps -= 2) {
      PrefetchBytes<sizeof(T) * kTileWidth * 2>(ahead);
      Step(left, kLeftRowStride, right);
      Step(left + kLeftStepStride, kLeftRowStride, right + right_stride);
      left += ptrdiff_t{2} * kLeftStepStride;
      right += 2 * right_stride;
      ahead += ptrdiff_t{2} * kTileWidth;
    }
    if (steps == 1) Step(left, kLeftRowStride, right);
  }

  template <typename T>
  HWY_INLINE void Step(const float* left, int64_t left_row_stride, const T* right) {
    Floats columns[kVectors];
    HWY_UNROLL(4)
    for (ptrdiff_t v = 0; v < kVectors; ++v) columns[v] = LoadAsFloats(right + v * kLanes);
    HWY_UNROLL(12)
    for (ptrdiff_t row = 0; row < kRows; ++row) {
      const Floats factor = hn::Set(kFloats, left[row * left_row_stride]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        sums_[row * kVectors + v] = hn::MulAdd(factor, columns[v], sums_[row * kVectors + v]);
      }
    }
  }

 private:
  Floats sums_[kRows * kVectors];
};

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
