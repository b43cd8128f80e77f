// The product for Q8_0, Q5_0, Q4_0 and MXFP4 weights, which have a scale for each 32 columns.
#include <algorithm>
#include <bit>
#include <cstring>

#include "server/matmul/product_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/matmul/product_blocks.cc"
#include <hwy/foreach_target.h>

#include "server/matmul/batch-inl.h"
#include "server/matmul/quant_panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// With VNNI, activations have a scale for each block, as in ggml. A dot product starts from the
// bits of kBias, and so needs no conversion to a float.
template <typename Slab>
  requires(Slab::kBlocks == 1 && kHasVnni)
class Arithmetic<Slab> {
 public:
  struct Input {
    int32_t quads[kBlockQuads];
    int32_t start;  // kBias, and what subtracting kZero from every quant adds.
    float scale;
    float unbias;  // -kBias * scale, which is exact since a scale ends in two zero bits.
  };

  // Blocks are encoded together, with a lane for each one's scale.
  static void Encode(const float* from, int64_t columns, Input* to) {
    for (int64_t first = 0; first < columns / kBlockColumns; first += kLanes) {
      EncodeBlocks(from + first * kBlockColumns,
                   std::min<int64_t>(kLanes, columns / kBlockColumns - first),
                   to + first * kStripTokens);
    }
  }

  template <int kRows, int kWidth, typename Weights>
  static HWY_INLINE void AddSlab(const Weights& weights, const Input* inputs, auto& prefetch,
                                 Floats* sums) {
    prefetch();
    Ints dots[kRows * kWidth];
    HWY_UNROLL(12)
    for (int i = 0; i < kRows * kWidth; ++i) dots[i] = hn::Set(kInts, inputs[i / kWidth].start);
    DotQuads<kRows, kWidth, kBlockQuads>(weights, inputs, 0, 0, dots);
    HWY_UNROLL(12)
    for (int i = 0; i < kRows * kWidth; ++i) {
      const Input& input = inputs[i / kWidth];
      const Floats dot = hn::MulAdd(hn::BitCast(kFloats, dots[i]), hn::Set(kFloats, input.scale),
                                    hn::Set(kFloats, input.unbias));
      sums[i] = hn::MulAdd(dot, weights.Scale(i % kWidth * kLanes), sums[i]);
    }
  }

  static HWY_INLINE Floats Finish(Floats sum, const Input& /*first*/) { return sum; }

 private:
  static HWY_INLINE void EncodeBlocks(const float* from, int64_t blocks, Input* to) {
    Ints each[kLanes];
    for (int64_t block = 0; block < kLanes; ++block) {
      each[block] =
          block < blocks ? LargestMagnitudes(from + block * kBlockColumns, kBlockColumns) : each[0];
    }
    const Ints largest = CombineEach(each, [](Ints a, Ints b) HWY_ATTR { return hn::Max(a, b); });
    const Floats scale =
        hn::AndNot(hn::BitCast(kFloats, hn::Set(kInts, 3)),
                   hn::Div(hn::BitCast(kFloats, largest), hn::Set(kFloats, kLargestInput)));
    float scales[kLanes];
    float factors[kLanes];
    hn::StoreU(scale, kFloats, scales);
    hn::StoreU(hn::Div(hn::Set(kFloats, 1), scale), kFloats, factors);
    for (int64_t block = 0; block < blocks; ++block) {
      Ints sum = hn::Zero(kInts);
      HWY_UNROLL(2)
      for (int64_t i = 0; i < kBlockColumns; i += kLanes) {
        sum = hn::Add(sum, RoundToBytes(from + block * kBlockColumns + i, factors[block],
                                        &to[block * kStripTokens].quads[i / 4]));
      }
      each[block] = sum;
    }
    int32_t starts[kLanes];
    hn::StoreU(hn::NegMulAdd(SumEach(each), hn::Set(kInts, Slab::kZero),
                             hn::BitCast(kInts, hn::Set(kFloats, kBias))),
               kInts, starts);
    for (int64_t block = 0; block < blocks; ++block, to += kStripTokens) {
      to->start = starts[block];
      to->scale = scales[block];
      to->unbias = -kBias * scales[block];
    }
  }
};

// Without VNNI, products are added up in 16 bits for as long as possible. A run is the columns that
// go to one such sum: 16 of a block, or 8 for Q8_0. Each run has a scale of its own, so coarse that
// no weights can overflow its sum. Q8_0 loses less by that than it gains by short runs, which
// confine an outlier. A run's scale is the token's times an integer factor, by which the
// instruction that widens the sums multiplies for free.
template <typename Slab>
  requires(Slab::kBlocks == 1 && !kHasVnni)
class Arithmetic<Slab> {
 public:
  struct Input {
    int32_t quads[kBlockQuads];
    // For each half of the block, 16 bits for each of its two runs.
    struct {
      int32_t factors;
      int32_t starts;  // What subtracting kZero from every quant adds.
    } halves[2];
    float scale;  // The token's.
  };

  static void Encode(const float* from, int64_t columns, Input* to) {
    // Until they are rounded, the quads hold the finest scale that each run allows.
    auto coarsest = hn::Set(kRunInts, kLeastMagnitude);
    for (int64_t block = 0; block < columns / kBlockColumns; ++block) {
      HWY_UNROLL(2)
      for (int64_t quad = 0; quad < kBlockQuads; quad += kRunLanes) {
        const auto scales = FinestScales(from + block * kBlockColumns + quad * 4);
        hn::StoreU(scales, kRunInts, &to[block * kStripTokens].quads[quad]);
        coarsest = hn::Max(coarsest, scales);
      }
    }
    const float scale = std::bit_cast<float>(hn::ReduceMax(kRunInts, coarsest)) / kLargestFactor;
    for (int64_t block = 0; block < columns / kBlockColumns; ++block) {
      Round(from + block * kBlockColumns, scale, to[block * kStripTokens]);
    }
  }

  template <int kRows, int kWidth, typename Weights>
  static HWY_INLINE void AddSlab(const Weights& weights, const Input* inputs, auto& prefetch,
                                 Floats* sums) {
    prefetch();
    Ints dots[kRows * kWidth];
    HWY_UNROLL(2)
    for (int stage = 0; stage < kStages; ++stage) {
      Ints runs[kRows * kWidth];
      HWY_UNROLL(12)
      for (int i = 0; i < kRows * kWidth; ++i) {
        runs[i] = hn::Set(kInts, inputs[i / kWidth].halves[stage].starts);
      }
      DotQuads<kRows, kWidth, kStageQuads>(weights, inputs, 0, stage * kStageQuads, runs);
      HWY_UNROLL(12)
      for (int i = 0; i < kRows * kWidth; ++i) {
        const Ints factors = hn::Set(kInts, inputs[i / kWidth].halves[stage].factors);
        dots[i] = MulAddPairs(runs[i], factors, stage == 0 ? hn::Zero(kInts) : dots[i]);
        if (stage + 1 < kStages) {
          dots[i] = InOrder(dots[i]);
        } else {
          sums[i] = InOrder(hn::MulAdd(hn::ConvertTo(kFloats, dots[i]),
                                       weights.Scale(i % kWidth * kLanes), sums[i]));
        }
      }
    }
  }

  static HWY_INLINE Floats Finish(Floats sum, const Input& first) {
    return hn::Mul(sum, hn::Set(kFloats, first.scale));
  }

 private:
  // Smaller quants leave room for both halves in one sum, which the first half describes.
  static constexpr int kStages = Slab::Block::kBits == 8 ? 2 : 1;
  static constexpr int kStageQuads = kBlockQuads / kStages;
  // For Q8_0, the magnitudes of a run's activations may add up to 255, and those of two neighbours
  // to 128. Rounding adds up to a half to each.
  static constexpr float kLargestRun = 251.9F;
  static constexpr float kLargestFactor = 16000;  // A block's dot product stays below 2^31.

  // Each 128 bits of these vectors are of one half of a block: two lanes for each of its runs.
  using RunTag = hn::CappedTag<float, kBlockQuads>;
  using RunFloats = hn::Vec<RunTag>;
  static constexpr RunTag kRunFloats{};
  static constexpr hn::RebindToSigned<RunTag> kRunInts{};
  static constexpr int kRunLanes = hn::MaxLanes(kRunFloats);

  template <typename Tag = RunTag>
  static HWY_INLINE RunFloats LoadQuad(const float* half, int64_t quad) {
    if constexpr (kRunLanes == 4) {
      return hn::LoadU(Tag(), half + quad * 4);
    } else {
      const hn::Half<Tag> narrow;
      return hn::Combine(Tag(), hn::LoadU(narrow, half + kBlockColumns / 2 + quad * 4),
                         hn::LoadU(narrow, half + quad * 4));
    }
  }

  // The bits of floats, among which a NaN is the largest.
  static HWY_INLINE auto FinestScales(const float* half) {
    const auto swap = [](RunFloats lanes) HWY_ATTR { return hn::Reverse2(kRunFloats, lanes); };
    const auto bits = [](RunFloats lanes) HWY_ATTR { return hn::BitCast(kRunInts, lanes); };
    RunFloats sum = hn::Zero(kRunFloats);
    auto largest = hn::Zero(kRunInts);
    HWY_UNROLL(4)
    for (int quad = 0; quad < 4; ++quad) {
      RunFloats magnitudes = hn::Abs(LoadQuad(half, quad));
      if constexpr (kStages > 1) magnitudes = hn::Add(magnitudes, swap(magnitudes));
      sum = quad == 0 ? magnitudes : hn::Add(sum, magnitudes);
      largest = quad == 0 ? bits(magnitudes) : hn::Max(largest, bits(magnitudes));
    }
    const RunFloats other = kStages > 1
                                ? hn::Mul(sum, hn::Set(kRunFloats, kLargestInput / kLargestRun))
                                : swap(hn::BitCast(kRunFloats, largest));
    return bits(hn::Mul(hn::BitCast(kRunFloats, hn::Max(largest, bits(other))),
                        hn::Set(kRunFloats, 1 / kLargestInput)));
  }

  static HWY_INLINE void Round(const float* from, float scale, Input& input) {
    const hn::Repartition<int16_t, RunTag> shorts;
    const hn::Repartition<int8_t, RunTag> bytes;
    const hn::CappedTag<int16_t, kRunLanes> narrow;
    const auto shared =
        hn::Max(hn::LoadDup128(kRunInts, input.quads), hn::LoadDup128(kRunInts, input.quads + 4));
    const RunFloats reciprocal = hn::Set(kRunFloats, 1 / scale);
    int16_t halves[8];
    HWY_UNROLL(2)
    for (int64_t first = 0; first < kBlockQuads; first += kRunLanes) {
      const auto finest = kStages == 1 ? shared : hn::LoadU(kRunInts, input.quads + first);
      const auto factors = hn::Add(
          hn::ConvertInRangeTo(kRunInts, hn::Mul(hn::BitCast(kRunFloats, finest), reciprocal)),
          hn::Set(kRunInts, 1));
      const RunFloats inverse = hn::Div(reciprocal, hn::ConvertTo(kRunFloats, factors));
      hn::Vec<decltype(kRunInts)> quants[4];
      HWY_UNROLL(4)
      for (int quad = 0; quad < 4; ++quad) {
        quants[quad] = RoundProduct(LoadQuad(from + first * 4, quad), inverse);
      }
      // These keep to each 128 bits.
      hn::StoreU(hn::ReorderDemote2To(bytes, hn::ReorderDemote2To(shorts, quants[0], quants[1]),
                                      hn::ReorderDemote2To(shorts, quants[2], quants[3])),
                 bytes, reinterpret_cast<int8_t*>(input.quads + first));
      const auto pairs = hn::Add(hn::Add(quants[0], quants[1]), hn::Add(quants[2], quants[3]));
      const auto starts =
          hn::Mul(hn::Add(pairs, hn::Reverse2(kRunInts, pairs)), hn::Set(kRunInts, -Slab::kZero));
      hn::StoreU(
          hn::DemoteTo(narrow, hn::Per4LaneBlockShuffle<3, 1, 2, 0>(hn::OddEven(starts, factors))),
          narrow, halves + first);
    }
    std::memcpy(input.halves, halves, sizeof(halves));
    if constexpr (kStages == 1) {
      const int16_t starts[] = {static_cast<int16_t>(halves[2] + halves[6]),
                                static_cast<int16_t>(halves[3] + halves[7])};
      std::memcpy(&input.halves[0].starts, starts, sizeof(starts));
    }
    input.scale = scale;
  }
};

template void RunBatches<QuantPanel<Q8Slab>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<QuantPanel<PlainSlab<4>>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<QuantPanel<PlainSlab<5>>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<QuantPanel<Fp4Slab>>(const Product&, std::span<std::byte>, Team&);

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
