// A few register tiles side by side, for attention's two products. They share their left operand,
// so that few rows still fill the registers. Compiled once for each instruction set.
#if defined(KVKEEP_KERNELS_WIDE_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_WIDE_TILE_INL_H
#undef KVKEEP_KERNELS_WIDE_TILE_INL_H
#else
#define KVKEEP_KERNELS_WIDE_TILE_INL_H
#endif

#include <algorithm>
#include <array>
#include <bit>

#include "lib/attention/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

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
