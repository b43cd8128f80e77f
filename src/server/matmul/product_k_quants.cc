// The product for Q4_K, Q5_K and Q6_K weights, which have a scale for each 256 columns and an
// integer factor for each part of those.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>

#include "server/matmul/product_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/matmul/product_k_quants.cc"
#include <hwy/foreach_target.h>

#include "server/matmul/batch-inl.h"
#include "server/matmul/quant_panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// Activations have a scale for each slab, as in ggml, so a slab's sum is an exact integer on every
// instruction set. The scale is so coarse that a part's dot product fits 16 bits for any weights,
// and one instruction can multiply it by its factor. That seldom asks for more than bytes do.
template <typename Slab>
  requires(Slab::kBlocks > 1)
class Arithmetic<Slab> {
  static constexpr int64_t kSlabColumns = Slab::kBlocks * kBlockColumns;
  static constexpr int kParts = Slab::kBlocks * Slab::kParts;

 public:
  struct Input {
    int32_t quads[kBlockQuads];
    // In 16 bits each, the sums of the activations in parts 2b and 2b + 1, if this is the slab's
    // block b: for their minimums, or times -kZero.
    int32_t offsets;
    float scale;  // Only in a slab's first block.
  };

  static void Encode(const float* from, int64_t columns, Input* to) {
    for (int64_t column = 0; column < columns;
         column += kSlabColumns, to += Slab::kBlocks * kStripTokens) {
      const Ints largest = LargestMagnitudes(from + column, kSlabColumns);
      to->scale = std::bit_cast<float>(hn::ReduceMax(kInts, largest)) / kLargestInput;
      const int32_t heaviest = Round(from + column, to);
      if (heaviest <= kPartLimit) continue;
      // Each rounding moves an activation by up to a half.
      constexpr int32_t kMostMoved = kPartColumns / 2;
      to->scale *= static_cast<float>(heaviest + kMostMoved) / (kPartLimit - kMostMoved);
      Round(from + column, to);
    }
  }

  template <int kRows, int kWidth, typename Weights>
  static HWY_INLINE void AddSlab(const Weights& weights, const Input* inputs, auto& prefetch,
                                 Floats* sums) {
    constexpr int kSize = kRows * kWidth;
    Ints totals[kSize];
    HWY_UNROLL(12)
    for (Ints& total : totals) total = hn::Zero(kInts);
    if constexpr (!Slab::kHasMinimums) AddOffsets<kRows, kWidth>(weights, inputs, totals);
    HWY_UNROLL(1)
    for (int64_t block = 0; block < Slab::kBlocks; ++block) {
      prefetch();
      HWY_UNROLL(2)
      for (int part = 0; part < Slab::kParts; ++part) {
        Ints dots[kSize];
        HWY_UNROLL(12)
        for (Ints& dot : dots) dot = hn::Zero(kInts);
        DotQuads<kRows, kWidth, kPartQuads>(weights, inputs, block, part * kPartQuads, dots);
        HWY_UNROLL(12)
        for (int i = 0; i < kSize; ++i) {
          totals[i] = InOrder(
              MulAddPairs(dots[i], weights.Factor(block * Slab::kParts + part, i % kWidth * kLanes),
                          totals[i]));
        }
      }
    }
    Ints minimums[kSize];
    HWY_UNROLL(12)
    for (Ints& minimum : minimums) minimum = hn::Zero(kInts);
    if constexpr (Slab::kHasMinimums) AddOffsets<kRows, kWidth>(weights, inputs, minimums);
    HWY_UNROLL(12)
    for (int i = 0; i < kSize; ++i) {
      const int lane = i % kWidth * kLanes;
      Floats total = hn::Mul(hn::ConvertTo(kFloats, totals[i]), weights.Scale(lane));
      if constexpr (Slab::kHasMinimums) {
        total = hn::NegMulAdd(hn::ConvertTo(kFloats, minimums[i]), weights.Minimum(lane), total);
      }
      sums[i] = InOrder(hn::MulAdd(total, hn::Set(kFloats, inputs[i / kWidth].scale), sums[i]));
    }
  }

  static HWY_INLINE Floats Finish(Floats sum, const Input& /*first*/) { return sum; }

 private:
  static constexpr int kPartQuads = kBlockQuads / Slab::kParts;
  static constexpr int kPartColumns = kPartQuads * 4;
  // For the sum of a part's positive activations, and of its negative ones.
  static constexpr int kPartLimit = INT16_MAX / ((1 << Slab::Block::kBits) - 1);

  template <int kRows, int kWidth, typename Weights>
  static HWY_INLINE void AddOffsets(const Weights& weights, const Input* inputs, Ints* totals) {
    HWY_UNROLL(4)
    for (int64_t pair = 0; pair < kParts / 2; ++pair) {
      HWY_UNROLL(12)
      for (int i = 0; i < kRows * kWidth; ++i) {
        totals[i] = InOrder(MulAddPairs(
            weights.OffsetFactors(pair, i % kWidth * kLanes),
            hn::Set(kInts, inputs[pair * kStripTokens + i / kWidth].offsets), totals[i]));
      }
    }
  }

  // Returns the largest of the sums that kPartLimit bounds.
  static HWY_NOINLINE int32_t Round(const float* from, Input* to) {
    // Each has a sum of quants in its low 16 bits, and of their magnitudes above.
    uint32_t sums[std::max(kParts, kLanes)];
    const float factor = 1 / to->scale;
    for (int64_t first = 0; first < kParts; first += kLanes) {
      Ints each[kLanes];
      for (int64_t part = first; part < first + kLanes; ++part) {
        Ints sum = hn::Zero(kInts);
        HWY_UNROLL(4)
        for (int64_t i = 0; i < kPartColumns && part < kParts; i += kLanes) {
          const int64_t column = part * kPartColumns + i;
          const Ints quants = RoundToBytes(
              from + column, factor,
              &to[column / kBlockColumns * kStripTokens].quads[column % kBlockColumns / 4]);
          sum = hn::Add(sum, hn::Add(quants, hn::ShiftLeft<16>(hn::Abs(quants))));
        }
        each[part - first] = sum;
      }
      hn::StoreU(hn::BitCast(kWords, SumEach(each)), kWords, sums + first);
    }
    int32_t heaviest = 0;
    int16_t offsets[kParts];
    for (int part = 0; part < kParts; ++part) {
      const auto sum = static_cast<int16_t>(sums[part]);
      const auto magnitudes = static_cast<int32_t>((sums[part] - sum) >> 16);
      heaviest = std::max(heaviest, (magnitudes + std::abs(sum)) / 2);
      offsets[part] = static_cast<int16_t>(Slab::kHasMinimums ? sum : -Slab::kZero * sum);
    }
    for (int64_t pair = 0; pair < kParts / 2; ++pair) {
      std::memcpy(&to[pair * kStripTokens].offsets, &offsets[2 * pair], sizeof(int32_t));
    }
    return heaviest;
  }
};

template void RunBatches<QuantPanel<MinimumsSlab<4>>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<QuantPanel<MinimumsSlab<5>>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<QuantPanel<SixBitSlab>>(const Product&, std::span<std::byte>, Team&);

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
