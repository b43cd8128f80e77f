// The product of a strip of weights with a tile of tokens, for floats and Q8_0. Compiled once for
// each instruction set.
//
// A format's kernel takes `kPanels` panels and up to `kTokens` tokens at a time. It has an `Input`
// (32 columns of one token), `Encode` to make one, and `Multiply`, which fills
// sums[token][panel][16] from inputs[run of 32 columns][kTokens]. Its constructor may prepare the
// strip in `workspace`, which has 16 bits for each of its weights.
#if defined(KVKEEP_KERNELS_PANEL_KERNELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_PANEL_KERNELS_INL_H
#undef KVKEEP_KERNELS_PANEL_KERNELS_INL_H
#else
#define KVKEEP_KERNELS_PANEL_KERNELS_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/panel.h"
#include "kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

static_assert(kPanelRows == kTileWidth && kQ8Columns == kInputColumns);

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
  const std::byte* NextToFetch() {
    return fetched_ == panels_ ? nullptr : first_ + (panels_ + fetched_++) * panel_bytes_;
  }

 private:
  const std::byte* first_;
  int64_t panel_bytes_;
  int64_t panels_;
  int64_t fetched_ = 0;
};

// Of 32 activations. They are compared as integers, so that a NaN wins and reaches the outputs. The
// floor keeps scales normal.
HWY_INLINE float LargestMagnitude(const float* from) {
  auto largest = hn::Set(kInts, std::bit_cast<int32_t>(1e-20F));
  HWY_UNROLL(8)
  for (int64_t i = 0; i < kInputColumns; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(hn::LoadU(kFloats, from + i))));
  }
  return std::bit_cast<float>(hn::ReduceMax(kInts, largest));
}

HWY_INLINE Floats LoadHalves(const uint16_t* from) {
  return LoadAsFloats(reinterpret_cast<const hwy::float16_t*>(from));
}

// Without this on each sum, GCC does all of a step's multiplies first, and runs out of registers.
template <typename Vector>
HWY_INLINE Vector InOrder(Vector sum) {
#if HWY_ARCH_X86
  asm volatile("" : "+v"(sum.raw));
#endif
  return sum;
}

template <typename T>
class FloatPanel {
 public:
  static constexpr int kPanels = 1;
  static constexpr int kTokens = kTileRows;

  struct Input {
    float values[kInputColumns];
  };

  static void Encode(const float* from, int64_t count, Input& input) {
    if (count == kInputColumns) {
      std::memcpy(input.values, from, sizeof(input.values));  // A constant size is inlined.
    } else {
      std::copy_n(from, count, input.values);
    }
  }

  FloatPanel(const Strip& strip, int64_t columns, int64_t /*tokens*/, std::byte* /*workspace*/)
      : weights_(strip.Panel<T>(0)), columns_(columns) {}

  template <int kRows>
  HWY_NOINLINE void Multiply(const Input* inputs, float* sums) const {
    Tile<kRows> tile;
    for (int64_t column = 0; column < columns_; column += kInputColumns, inputs += kTileRows) {
      const T* weights = weights_ + column * kPanelRows;
      tile.template Accumulate<kInputColumns, 1>(
          reinterpret_cast<const float*>(inputs), weights, kPanelRows,
          std::min(kInputColumns, columns_ - column), weights + kWeightsAhead);
    }
    tile.Store(sums, kPanelRows);
  }

 private:
  static constexpr int64_t kWeightsAhead = kPrefetchBytes / sizeof(T);

  const T* weights_;
  int64_t columns_;
};

// Activations are rounded to 16 bits, with a scale for each 32. A block's sum is then exact in 32
// bits, and takes only pairwise 16-bit multiply-adds, which every instruction set has.
class Q8Panel {
 public:
  static constexpr int kPanels = kStripPanels;
  static constexpr int kTokens = kStripTokens;

  struct Input {
    int32_t pairs[kInputColumns / 2];  // Two 16-bit quants each.
    float scale;
  };

  static void Encode(const float* from, int64_t /*count*/, Input& input) {
    const float magnitude = LargestMagnitude(from);
    input.scale = magnitude / kLargestQuant;
    const Floats factor = hn::Set(kFloats, kLargestQuant / magnitude);
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kInputColumns / 2; i += kLanes) {
      const auto low = hn::NearestInt(hn::Mul(hn::LoadU(kFloats, from + 2 * i), factor));
      const auto high = hn::NearestInt(hn::Mul(hn::LoadU(kFloats, from + 2 * i + kLanes), factor));
      hn::StoreU(hn::BitCast(kInts, hn::OrderedDemote2To(kShorts, low, high)), kInts,
                 input.pairs + i);
    }
  }

  // For many tokens, widening the weights once costs less than widening them on each load.
  Q8Panel(const Strip& strip, int64_t columns, int64_t tokens, std::byte* workspace)
      : strip_(strip), blocks_(columns / kQ8Columns) {
    if (tokens < kWideTokens) return;
    wide_ = reinterpret_cast<int16_t*>(workspace);
    for (int64_t panel = 0; panel < kPanels; ++panel) {
      const auto* slabs = strip_.Panel<Q8Slab>(panel);
      for (int64_t block = 0; block < blocks_; ++block) {
        PrefetchBytes<sizeof(Q8Slab)>(&slabs[block + kSlabsAhead]);
        int16_t* to = wide_ + (block * kPanels + panel) * kSlabQuants;
        HWY_UNROLL(4)
        for (int64_t i = 0; i < kSlabQuants; i += kShortLanes) {
          hn::StoreU(LoadShorts(Quants(slabs[block]) + i), kShorts, to + i);
        }
      }
    }
  }

  template <int kRows>
  HWY_INLINE void Multiply(const Input* inputs, float* sums) {
    std::fill_n(sums, kRows * kStripRows, 0.0F);
    if constexpr (kRows == kTokens) {
      if (wide_) return AddWide(inputs, sums);
    }
    for (int64_t panel = 0; panel < kPanels; ++panel) {
      AddPanel<kRows>(strip_.Panel<Q8Slab>(panel), inputs, sums + panel * kPanelRows);
    }
  }

 private:
  using ShortTag = hn::Repartition<int16_t, IntTag>;
  using Shorts = hn::Vec<ShortTag>;
  using Ints = hn::Vec<IntTag>;

  static constexpr ShortTag kShorts{};
  static constexpr int64_t kShortLanes = int64_t{2} * kLanes;
  static constexpr float kLargestQuant = 32767;
  static constexpr int64_t kSlabQuants = kQ8Columns * kPanelRows;
  static constexpr int64_t kWideTokens = int64_t{kTokens} * 4 / kPanels;
  static constexpr int64_t kSlabsAhead = kPrefetchBytes / kSlabQuants;

  static HWY_INLINE Shorts LoadShorts(const int16_t* from) { return hn::LoadU(kShorts, from); }
  static HWY_INLINE Shorts LoadShorts(const int8_t* from) {
    return hn::PromoteTo(kShorts, hn::LoadU(hn::Rebind<int8_t, ShortTag>(), from));
  }

  static const int8_t* Quants(const Q8Slab& slab) {
    return reinterpret_cast<const int8_t*>(&slab.quants);
  }

  template <int kRows>
  HWY_NOINLINE void AddPanel(const Q8Slab* slabs, const Input* inputs, float* sums) const {
    for (int64_t block = 0; block < blocks_; ++block, inputs += kTokens) {
      PrefetchBytes<sizeof(Q8Slab)>(&slabs[block + kSlabsAhead]);
      AddBlock<kRows, kVectors>(Quants(slabs[block]), &slabs, block, inputs, sums);
    }
  }

  HWY_NOINLINE void AddWide(const Input* inputs, float* sums) {
    const Q8Slab* panels[kPanels];
    for (int panel = 0; panel < kPanels; ++panel) panels[panel] = strip_.Panel<Q8Slab>(panel);
    const std::byte* ahead = strip_.NextToFetch();
    const int16_t* quants = wide_;
    for (int64_t block = 0; block < blocks_; ++block, inputs += kTokens) {
      if (ahead) PrefetchBytes<sizeof(Q8Slab)>(ahead + block * sizeof(Q8Slab));
      AddBlock<kTokens, kStripVectors>(quants + block * kPanels * kSlabQuants, panels, block,
                                       inputs, sums);
    }
  }

  // For `kWidth` vectors of outputs. The scales come from `panels`.
  template <int kRows, int kWidth, typename Quant>
  static HWY_INLINE void AddBlock(const Quant* quants, const Q8Slab* const* panels, int64_t block,
                                  const Input* inputs, float* sums) {
    Ints dots[kRows * kWidth];
    HWY_UNROLL(24)
    for (Ints& dot : dots) dot = hn::Zero(kInts);
    HWY_UNROLL(16)
    for (int64_t pair = 0; pair < kInputColumns / 2; ++pair) {
      AddPair<kRows, kWidth>(quants, inputs, pair, dots);
    }
    HWY_UNROLL(4)
    for (int64_t v = 0; v < kWidth; ++v) {
      const Floats weight_scales =
          LoadHalves(&panels[v / kVectors][block].scales[v % kVectors * kLanes]);
      HWY_UNROLL(12)
      for (int64_t row = 0; row < kRows; ++row) {
        float* sum = sums + row * kStripRows + v * kLanes;
        const Floats scale = hn::Mul(weight_scales, hn::Set(kFloats, inputs[row].scale));
        const Floats dot = hn::ConvertTo(kFloats, dots[row * kWidth + v]);
        hn::StoreU(hn::MulAdd(dot, scale, hn::LoadU(kFloats, sum)), kFloats, sum);
      }
    }
  }

  template <int kRows, int kWidth, typename Quant>
  static HWY_INLINE void AddPair(const Quant* quants, const Input* inputs, int64_t pair,
                                 Ints* dots) {
    Shorts weights[kWidth];
    HWY_UNROLL(4)
    for (int64_t v = 0; v < kWidth; ++v) {
      weights[v] = LoadShorts(quants + v / kVectors * kSlabQuants +
                              (pair * kVectors + v % kVectors) * kShortLanes);
    }
    HWY_UNROLL(12)
    for (int64_t row = 0; row < kRows; ++row) {
      const Shorts input = hn::BitCast(kShorts, hn::Set(kInts, inputs[row].pairs[pair]));
      HWY_UNROLL(4)
      for (int64_t v = 0; v < kWidth; ++v) {
        Ints& dot = dots[row * kWidth + v];
        dot = MulAddPairs(weights[v], input, dot);
      }
    }
  }

  static HWY_INLINE Ints MulAddPairs(Shorts a, Shorts b, Ints sum) {
#if HWY_ARCH_X86
    Ints unused = hn::Zero(kInts);  // On x86 this form keeps lanes in order, and uses VNNI.
    return InOrder(hn::ReorderWidenMulAccumulate(kInts, a, b, sum, unused));
#else
    return hn::Add(sum, hn::WidenMulPairwiseAdd(kInts, a, b));
#endif
  }

  Strip strip_;
  int64_t blocks_;
  int16_t* wide_ = nullptr;
};

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
