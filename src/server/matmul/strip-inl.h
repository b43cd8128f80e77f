// What the kernels that multiply a strip of weights with a tile of tokens share. Compiled once for
// each instruction set.
//
// A format's kernel takes `kPanels` panels and up to `kTokens` tokens at a time. It has an `Input`
// (32 columns of one token), `Encode` to make several, and `Multiply`, which fills
// sums[token][panel][16] from inputs[run of 32 columns][kTokens]. Its constructor may prepare the
// strip in `workspace`, which has 16 bits for each of its weights.
#if defined(KVKEEP_KERNELS_STRIP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_STRIP_INL_H
#undef KVKEEP_KERNELS_STRIP_INL_H
#else
#define KVKEEP_KERNELS_STRIP_INL_H
#endif

#include <algorithm>
#include <array>
#include <bit>

#include "lib/attention/tile-inl.h"
#include "server/matmul/panel.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

static_assert(kPanelRows == kTileWidth);

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
inline constexpr bool kHasVnni = true;
#else
inline constexpr bool kHasVnni = false;
#endif

using Ints = hn::Vec<IntTag>;

inline constexpr int64_t kPrefetchBytes = 2048;

// Where one vector spans a panel, a tile of one panel would load an input for every multiply, and
// loads would limit it. So integer tiles are two panels wide there, and half as tall.
inline constexpr int kStripPanels = kVectors == 1 ? kMaxStripPanels : 1;
inline constexpr int kStripVectors = kStripPanels * kVectors;
inline constexpr int kStripTokens = kTileRows / kStripPanels;
inline constexpr int64_t kStripRows = kStripPanels * kPanelRows;

// Neighbouring panels.
class Strip {
 public:
  Strip(const std::byte* first, int64_t panel_bytes, int64_t panels)
      : first_(first), panel_bytes_(panel_bytes), panels_(panels) {}

  // A matrix's last strip may be short. Its last panel then stands for those that it lacks.
  template <typename T>
  const T* Panel(int64_t index) const {
    return reinterpret_cast<const T*>(first_ + std::min(index, panels_ - 1) * panel_bytes_);
  }

  // Each panel of the next strip in turn, to be prefetched; then null.
  const std::byte* NextToPrefetch() {
    return fetched_ == panels_ ? nullptr : first_ + (panels_ + fetched_++) * panel_bytes_;
  }

 private:
  const std::byte* first_;
  int64_t panel_bytes_;
  int64_t panels_;
  int64_t fetched_ = 0;
};

// A run of one token's activations, and where it is encoded.
template <typename Input>
struct InputRun {
  const float* from;
  int64_t count;  // 32, unless the weights are floats.
  Input* to;
};

// Runs are encoded together, with a lane for each one's scale. A run may be listed twice.
template <typename Input>
using InputRuns = std::array<InputRun<Input>, kLanes>;

// Lane i of the result combines all lanes of vectors[i].
template <typename Combine>
HWY_INLINE Ints CombineEach(Ints* vectors, const Combine& combine) {
  HWY_UNROLL(4)
  for (ptrdiff_t left = kLanes / 2; left > 0; left /= 2) {
    HWY_UNROLL(8)
    for (ptrdiff_t i = 0; i < left; ++i) {
      vectors[i] = combine(hn::ConcatEven(kInts, vectors[2 * i + 1], vectors[2 * i]),
                           hn::ConcatOdd(kInts, vectors[2 * i + 1], vectors[2 * i]));
    }
  }
  return vectors[0];
}

// Sets each run's scale so that its largest magnitude is `largest_quant`, and gives the
// reciprocals. Magnitudes are compared as integers, so that a NaN wins and reaches the outputs. The
// floor keeps scales normal.
template <typename Input>
HWY_INLINE std::array<float, kLanes> ChooseScales(const InputRuns<Input>& runs,
                                                  float largest_quant) {
  Ints largest[kLanes];
  HWY_UNROLL(16)
  for (int run = 0; run < kLanes; ++run) {
    largest[run] = hn::Set(kInts, std::bit_cast<int32_t>(1e-20F));
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kInputColumns; i += kLanes) {
      const Floats magnitudes = hn::Abs(hn::LoadU(kFloats, runs[run].from + i));
      largest[run] = hn::Max(largest[run], hn::BitCast(kInts, magnitudes));
    }
  }
  const Floats magnitudes = hn::BitCast(
      kFloats, CombineEach(largest, [](Ints a, Ints b) HWY_ATTR { return hn::Max(a, b); }));
  std::array<float, kLanes> scales;
  std::array<float, kLanes> factors;
  hn::StoreU(hn::Div(magnitudes, hn::Set(kFloats, largest_quant)), kFloats, scales.data());
  hn::StoreU(hn::Div(hn::Set(kFloats, largest_quant), magnitudes), kFloats, factors.data());
  for (int run = 0; run < kLanes; ++run) runs[run].to->scale = scales[run];
  return factors;
}

HWY_INLINE Floats LoadHalves(const uint16_t* from) {
  return LoadAsFloats(reinterpret_cast<const hwy::float16_t*>(from));
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
