// The kernel for quantised weights, as strip-inl.h describes one. Compiled once for each
// instruction set.
//
// Activations are rounded to bytes, each token by itself, and multiplied with the unsigned quants
// as integers. How they are scaled is up to a format's `Arithmetic`.
#if defined(KVKEEP_KERNELS_QUANT_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_QUANT_PANEL_INL_H
#undef KVKEEP_KERNELS_QUANT_PANEL_INL_H
#else
#define KVKEEP_KERNELS_QUANT_PANEL_INL_H
#endif

#include <array>
#include <bit>
#include <cstdint>

#include "server/matmul/slab_reader-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

inline constexpr float kLargestInput = 127;
// Activations count as at least this large when a scale is chosen, which keeps scales normal.
inline constexpr int32_t kLeastMagnitude = std::bit_cast<int32_t>(1e-20F);

// Magnitudes are compared as integers, so that a NaN wins and reaches the outputs.
HWY_INLINE Ints LargestMagnitudes(const float* from, int64_t count) {
  Ints largest = hn::Set(kInts, kLeastMagnitude);
  HWY_UNROLL(4)
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(hn::LoadU(kFloats, from + i))));
  }
  return largest;
}

// Adding an integer below 2^22 to this float adds it to its bits, and the reverse.
inline constexpr float kBias = 3 << 22;

// The integers nearest to small products.
template <typename Vector>
HWY_INLINE auto RoundProduct(Vector values, Vector factors) {
  const hn::RebindToSigned<hn::DFromV<Vector>> ints;
  const Vector bias = hn::Set(hn::DFromV<Vector>(), kBias);
  return hn::Sub(hn::BitCast(ints, hn::MulAdd(values, factors, bias)), hn::BitCast(ints, bias));
}

// Writes a vector of activations times `factor` as bytes, and returns them.
HWY_INLINE Ints RoundToBytes(const float* from, float factor, void* to) {
  const hn::Rebind<int8_t, IntTag> narrow;
  const Ints quants = RoundProduct(hn::LoadU(kFloats, from), hn::Set(kFloats, factor));
  hn::StoreU(hn::DemoteTo(narrow, quants), narrow, static_cast<int8_t*>(to));
  return quants;
}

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

HWY_INLINE Ints SumEach(Ints* vectors) {
  return CombineEach(vectors, [](Ints a, Ints b) HWY_ATTR { return hn::Add(a, b); });
}

// sum + the products of the two 16-bit halves of each lane.
template <typename Left, typename Right>
HWY_INLINE Ints MulAddPairs(Left left, Right right, Ints sum) {
  const auto a = hn::BitCast(kShorts, left);
  const auto b = hn::BitCast(kShorts, right);
  Ints unused = hn::Zero(kInts);
  if constexpr (kHasVnni) return hn::ReorderWidenMulAccumulate(kInts, a, b, sum, unused);
  return hn::Add(sum, hn::WidenMulPairwiseAdd(kInts, a, b));
}

// Adds the products over `kQuads` quads of a block to dots[kRows tokens][kWidth vectors]. With VNNI
// a lane is one sum. Without, it is two of 16 bits, of each quad's first two columns and of its
// last two, which wrap around. Two products must not overflow 16 bits.
template <int kRows, int kWidth, int kQuads, typename Weights, typename Input>
HWY_INLINE void DotQuads(const Weights& weights, const Input* inputs, int64_t block, int first_quad,
                         Ints* dots) {
  const hn::Repartition<uint8_t, IntTag> unsigned_bytes;
  const hn::Repartition<int8_t, IntTag> signed_bytes;
  constexpr int kGroup = kWidth > 4 ? 2 : kWidth;  // As many as have room in registers.
  HWY_UNROLL(32)
  for (int done = 0; done < kQuads * kWidth; done += kGroup) {
    const int quad = first_quad + done / kWidth;
    const int first = done % kWidth;
    hn::Vec<decltype(unsigned_bytes)> quants[kGroup];
    HWY_UNROLL(4)
    for (int v = 0; v < kGroup; ++v) {
      quants[v] =
          InOrder(hn::BitCast(unsigned_bytes, weights.Quad(block, quad, (first + v) * kLanes)));
    }
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      const auto input =
          hn::BitCast(signed_bytes, hn::Set(kInts, inputs[block * kStripTokens + row].quads[quad]));
      Ints* row_dots = dots + ptrdiff_t{row} * kWidth + first;
      hn::Vec<decltype(kShorts)> pairs[kGroup];
      HWY_UNROLL(4)
      for (int v = 0; v < kGroup; ++v) {
        if constexpr (kHasVnni) {
          row_dots[v] = InOrder(hn::SumOfMulQuadAccumulate(kInts, quants[v], input, row_dots[v]));
        } else {
          pairs[v] = InOrder(hn::SatWidenMulPairwiseAdd(kShorts, quants[v], input));
        }
      }
      HWY_UNROLL(4)
      for (int v = 0; v < kGroup && !kHasVnni; ++v) {
        row_dots[v] =
            InOrder(hn::BitCast(kInts, hn::Add(hn::BitCast(kShorts, row_dots[v]), pairs[v])));
      }
    }
  }
}

// Has the kernel's `Input` and `Encode`. `AddSlab<kRows, kWidth>` adds a
// slab's products to sums[kRows tokens][kWidth vectors], and calls `prefetch` for each block.
// `Finish` makes outputs of such sums, given the token's first `Input`.
template <typename Slab>
class Arithmetic;

template <typename Slab>
class QuantPanel : public Arithmetic<Slab> {
 public:
  using typename Arithmetic<Slab>::Input;

  static constexpr int kPanels = kStripPanels;
  static constexpr int kTokens = kStripTokens;
  static constexpr int kFarTokens = kVectors <= 2 ? 2 : 0;  // Their sums must fit the registers.

  // Weights come from memory at an even pace: each tile prefetches its tokens' share of a strip,
  // from so far ahead that the first tile finds all that it reads.
  QuantPanel(const Strip& strip, int64_t columns, int64_t tokens, std::byte* workspace)
      : strip_(strip),
        slabs_(columns / kColumns),
        tile_pace_(hwy::DivCeil(kBlockBytes<Slab> * kTokens, tokens)),
        ahead_(strip.Panel<std::byte>(0)) {
    if (!kUnpacks || tokens < kWideTokens) {
      ahead_ += kPrefetchBytes + strip.bytes() -
                strip.bytes() * kTokens / std::max<int64_t>(tokens, kTokens);
      return;
    }
    wide_ = reinterpret_cast<WideSlab<Slab>*>(workspace);
    Prefetcher prefetch(ahead_ + kPrefetchBytes, kBlockBytes<Slab>);
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto* slabs = strip.Panel<Slab>(panel);
      for (int64_t i = 0; i < slabs_; ++i) wide_[i].Fill(panel, PackedSlab(slabs[i]), prefetch);
    }
    ahead_ = prefetch.next();
  }

  template <int kRows>
  HWY_INLINE void Multiply(const Input* inputs, float* sums) {
    const int64_t pace = tile_pace_ * kRows / kTokens;
    if constexpr (kUnpacks && kRows == kTokens) {
      if (wide_)
        return MultiplyPaced<kRows, kStripVectors, const WideSlab<Slab>&>(wide_, inputs,
                                                                          pace * kPanels, sums);
    }
    for (int64_t panel = 0; panel < kPanels; ++panel) {
      MultiplyPaced<kRows, kVectors, PackedSlab<Slab>>(strip_.Panel<Slab>(panel), inputs, pace,
                                                       sums + panel * kPanelRows);
    }
  }

  template <int kRows, size_t kCount>
  static HWY_NOINLINE void MultiplyFar(const std::array<const std::byte*, kCount>& panels,
                                       int64_t columns, const Input* inputs, float* sums) {
    const auto slab = [panels](int64_t i) HWY_ATTR { return FarSlabs<Slab, kCount>(panels, i); };
    AddUp<kRows, kCount * kVectors>(
        slab, columns / kColumns, inputs, [] {}, sums, kCount * kPanelRows);
  }

 private:
  static constexpr int64_t kColumns = Slab::kBlocks * kBlockColumns;
  static_assert(sizeof(WideSlab<Slab>) <= kStripRows * kColumns * sizeof(int16_t));

  // Bytes need no unpacking, but a copy brings a strip's panels together, in whole cache lines.
  // SSE2 is not worth the code.
  static constexpr bool kUnpacks = (Slab::Block::kBits < 8 || kPanels > 1) && kTokens > 3;
  static constexpr int64_t kWideTokens = int64_t{kTokens} * (kPanels > 1 ? 2 : 3);

  template <int kRows, int kWidth, typename Reader, typename Stored>
  HWY_NOINLINE void MultiplyPaced(const Stored* slabs, const Input* inputs, int64_t pace,
                                  float* sums) {
    Prefetcher prefetch(ahead_, pace);
    const auto slab = [&](int64_t i) -> Reader { return Reader(slabs[i]); };
    AddUp<kRows, kWidth>(slab, slabs_, inputs, prefetch, sums, kStripRows);
    ahead_ = prefetch.next();
  }

  // `slab(i)` reads slab i. Each token's outputs are `stride` behind the last one's.
  template <int kRows, int kWidth, typename Slabs, typename Prefetch>
  static HWY_INLINE void AddUp(const Slabs& slab, int64_t slabs, const Input* inputs,
                               Prefetch&& prefetch, float* to, int64_t stride) {
    Floats sums[kRows * kWidth];
    HWY_UNROLL(12)
    for (Floats& sum : sums) sum = hn::Zero(kFloats);
    for (int64_t i = 0; i < slabs; ++i) {
      Arithmetic<Slab>::template AddSlab<kRows, kWidth>(
          slab(i), inputs + i * Slab::kBlocks * kTokens, prefetch, sums);
    }
    HWY_UNROLL(12)
    for (int64_t i = 0; i < int64_t{kRows} * kWidth; ++i) {
      hn::StoreU(Arithmetic<Slab>::Finish(sums[i], inputs[i / kWidth]), kFloats,
                 to + i / kWidth * stride + i % kWidth * kLanes);
    }
  }

  Strip strip_;
  int64_t slabs_;
  int64_t tile_pace_;  // The bytes that a whole tile prefetches for each block of a panel.
  const std::byte* ahead_;
  WideSlab<Slab>* wide_ = nullptr;
};

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
