// The product for Q8_0 weights. With VNNI it runs on bytes, as the smaller formats do.
//
// Without VNNI a pair of products of full bytes overflows 16 bits, so bytes are no quicker than
// shorts. Activations are then rounded to 16 bits, with a scale for each 32. A block's sum is
// exact.
#include <algorithm>
#include <type_traits>

#include "server/matmul/product_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/matmul/product_q8.cc"
#include <hwy/foreach_target.h>

#include "server/matmul/batch-inl.h"
#include "server/matmul/byte_panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

class ShortPanel {
 public:
  static constexpr int kPanels = kStripPanels;
  static constexpr int kTokens = kStripTokens;

  struct Input {
    int32_t pairs[2][kBlockQuads];  // Of each quad's even columns, and of its odd ones.
    float scale;
  };

  static void Encode(const InputRuns<Input>& runs) {
    const std::array factors = ChooseScales(runs, kLargestQuant);
    for (int run = 0; run < kLanes; ++run) {
      Round(runs[run].from, hn::Set(kFloats, factors[run]), *runs[run].to);
    }
  }

  // For many tokens, widening the weights once costs less than widening them on each load.
  ShortPanel(const Strip& strip, int64_t columns, int64_t tokens, std::byte* workspace)
      : strip_(strip), blocks_(columns / kInputColumns) {
    if (kPanels == 1 && tokens > kTokens && tokens < kWideTokens) {
      pacing_tokens_ = tokens;
      ahead_bytes_ += blocks_ * kSlabBytes * (tokens - kTokens) / tokens;
    }
    if (tokens < kWideTokens) return;
    wide_ = reinterpret_cast<int16_t*>(workspace);
    for (int64_t panel = 0; panel < kPanels; ++panel) {
      const auto* slabs = strip_.Panel<Q8Slab>(panel);
      for (int64_t block = 0; block < blocks_; ++block) {
        PrefetchBytes<sizeof(Q8Slab)>(&slabs[block + kSlabsAhead]);
        int16_t* to = wide_ + (block * kPanels + panel) * kSlabQuants;
        HWY_UNROLL(16)
        for (int64_t pair = 0; pair < kInputColumns / 2; ++pair) {
          HWY_UNROLL(4)
          for (int64_t v = 0; v < kVectors; ++v, to += kShortLanes) {
            hn::StoreU(LoadPair(Quants(slabs[block]), pair, v), kShorts, to);
          }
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
    const int64_t pace = pacing_tokens_ == 0 ? kSlabBytes : kSlabBytes * kRows / pacing_tokens_;
    for (int64_t panel = 0; panel < kPanels; ++panel) {
      AddPanel<kRows>(strip_.Panel<Q8Slab>(panel), inputs, pace, sums + panel * kPanelRows);
    }
    ahead_bytes_ += blocks_ * pace;
  }

 private:
  using ShortTag = hn::Repartition<int16_t, IntTag>;
  using Shorts = hn::Vec<ShortTag>;

  static constexpr ShortTag kShorts{};
  static constexpr int64_t kShortLanes = int64_t{2} * kLanes;
  static constexpr float kLargestQuant = 32767;
  static constexpr int64_t kSlabQuants = kInputColumns * kPanelRows;
  static constexpr int64_t kWideTokens = int64_t{kTokens} * 4 / kPanels;
  static constexpr int64_t kSlabBytes = sizeof(Q8Slab);
  static constexpr int64_t kSlabsAhead = kPrefetchBytes / kSlabQuants;

  static HWY_INLINE void Round(const float* from, Floats factor, Input& input) {
    const hn::CappedTag<int16_t, kInputColumns / 2> tag;
    const hn::Rebind<int16_t, IntTag> narrow;
    HWY_ALIGN int16_t quants[kInputColumns];
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kInputColumns; i += kLanes) {
      const Ints rounded = hn::NearestInt(hn::Mul(hn::LoadU(kFloats, from + i), factor));
      hn::StoreU(hn::DemoteTo(narrow, rounded), narrow, quants + i);
    }
    HWY_UNROLL(2)
    for (size_t i = 0; i < kInputColumns / 2; i += hn::MaxLanes(tag)) {
      const auto low = hn::LoadU(tag, quants + 2 * i);
      const auto high = hn::LoadU(tag, quants + 2 * i + hn::MaxLanes(tag));
      hn::StoreU(hn::ConcatEven(tag, high, low), tag,
                 reinterpret_cast<int16_t*>(input.pairs[0]) + i);
      hn::StoreU(hn::ConcatOdd(tag, high, low), tag,
                 reinterpret_cast<int16_t*>(input.pairs[1]) + i);
    }
  }

  // Vector `v` of a panel's rows. Pairs 2q and 2q + 1 are the even and the odd columns of quad q.
  static HWY_INLINE Shorts LoadPair(const int16_t* wide, int64_t pair, int64_t v) {
    return hn::LoadU(kShorts, wide + (pair * kVectors + v) * kShortLanes);
  }
  static HWY_INLINE Shorts LoadPair(const int8_t* quants, int64_t pair, int64_t v) {
    const Shorts quads = LoadPair(reinterpret_cast<const int16_t*>(quants), pair / 2, v);
    return hn::ShiftRight<8>(pair % 2 == 0 ? hn::ShiftLeft<8>(quads) : quads);
  }

  static const int8_t* Quants(const Q8Slab& slab) {
    return reinterpret_cast<const int8_t*>(&slab.blocks);
  }

  // Prefetching moves on by `pace` bytes for each slab.
  template <int kRows>
  HWY_NOINLINE void AddPanel(const Q8Slab* slabs, const Input* inputs, int64_t pace,
                             float* sums) const {
    const std::byte* ahead = reinterpret_cast<const std::byte*>(slabs) + ahead_bytes_;
    for (int64_t block = 0; block < blocks_; ++block, inputs += kTokens, ahead += pace) {
      PrefetchBytes<sizeof(Q8Slab)>(ahead);
      AddBlock<kRows, kVectors>(Quants(slabs[block]), &slabs, block, inputs, sums);
    }
  }

  HWY_NOINLINE void AddWide(const Input* inputs, float* sums) {
    const Q8Slab* panels[kPanels];
    for (int panel = 0; panel < kPanels; ++panel) panels[panel] = strip_.Panel<Q8Slab>(panel);
    const std::byte* ahead = strip_.NextToPrefetch();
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
      weights[v] = LoadPair(quants + v / kVectors * kSlabQuants, pair, v % kVectors);
    }
    HWY_UNROLL(12)
    for (int64_t row = 0; row < kRows; ++row) {
      const Shorts input =
          hn::BitCast(kShorts, hn::Set(kInts, inputs[row].pairs[pair % 2][pair / 2]));
      HWY_UNROLL(4)
      for (int64_t v = 0; v < kWidth; ++v) {
        Ints& dot = dots[row * kWidth + v];
        dot = MulAddPairs(weights[v], input, dot);
      }
    }
  }

  static HWY_INLINE Ints MulAddPairs(Shorts a, Shorts b, Ints sum) {
    return InOrder(hn::Add(sum, hn::WidenMulPairwiseAdd(kInts, a, b)));
  }

  Strip strip_;
  int64_t blocks_;
  // Of a few tiles of tokens, only the first finds the panel in memory. So that memory does not
  // rest during the others, each tile prefetches its tokens' share of the way. 0 if there is no
  // sharing.
  int64_t pacing_tokens_ = 0;
  int64_t ahead_bytes_ = kSlabsAhead * kSlabBytes;  // From the panel's start, for the next tile.
  int16_t* wide_ = nullptr;
};

template void RunBatches<std::conditional_t<kHasVnni, BytePanel<Q8Slab>, ShortPanel>>(
    const Product&, std::span<std::byte>, Team&);

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
