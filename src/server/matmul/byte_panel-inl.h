// The kernel for a panel of 4-, 5- or 6-bit weights, and with VNNI of Q8_0 too, as strip-inl.h
// describes one. Compiled once for each instruction set.
//
// Activations are rounded to 8 bits, with a scale for each 32. The sum over a part of a block is
// then an exact integer, whichever instructions make it.
#if defined(KVKEEP_KERNELS_BYTE_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_BYTE_PANEL_INL_H
#undef KVKEEP_KERNELS_BYTE_PANEL_INL_H
#else
#define KVKEEP_KERNELS_BYTE_PANEL_INL_H
#endif

#include <bit>
#include <cstdint>
#include <type_traits>

#include "server/matmul/panel.h"
#include "server/matmul/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

template <typename Slab>
class BytePanel {
 public:
  static constexpr int kPanels = kStripPanels;
  static constexpr int kTokens = kStripTokens;

  struct Input {
    int32_t quads[kBlockQuads];
    // Where each part's sum starts, which stands for subtracting kZero from every quant.
    int32_t starts[Slab::kParts];
    float scale;
    float total;  // Of the rounded activations, for the minimums.
  };

  static void Encode(const InputRuns<Input>& runs) {
    const std::array factors = ChooseScales(runs, kLargestInput);
    const hn::Rebind<int8_t, IntTag> narrow;
    HWY_UNROLL(2)
    for (int64_t part = 0; part < Slab::kParts; ++part) {
      Ints sums[kLanes];
      HWY_UNROLL(16)
      for (int run = 0; run < kLanes; ++run) {
        sums[run] = hn::Zero(kInts);
        HWY_UNROLL(8)
        for (int64_t i = part * kPartQuads * 4; i < (part + 1) * kPartQuads * 4; i += kLanes) {
          const Ints quants = hn::NearestInt(
              hn::Mul(hn::LoadU(kFloats, runs[run].from + i), hn::Set(kFloats, factors[run])));
          hn::StoreU(hn::DemoteTo(narrow, quants), narrow,
                     reinterpret_cast<int8_t*>(runs[run].to->quads) + i);
          sums[run] = hn::Add(sums[run], quants);
        }
      }
      int32_t totals[kLanes];  // Anything, after a NaN.
      hn::StoreU(CombineEach(sums, [](Ints a, Ints b) HWY_ATTR { return hn::Add(a, b); }), kInts,
                 totals);
      for (int run = 0; run < kLanes; ++run) {
        Input& input = *runs[run].to;
        input.starts[part] = static_cast<int32_t>(-Slab::kZero * int64_t{totals[run]});
        if constexpr (Slab::kHasMinimums)
          input.total = input.scale * static_cast<float>(totals[run]);
      }
    }
  }

  // One token reads the slabs. More than one share the work of unpacking them.
  BytePanel(const Strip& strip, int64_t columns, int64_t tokens, std::byte* workspace)
      : strip_(strip), blocks_(columns / kInputColumns) {
    if (tokens == 1) return;
    wide_ = reinterpret_cast<WideBlock*>(workspace);
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto* slabs = strip_.Panel<Slab>(panel);
      for (int64_t block = 0; block < blocks_; ++block) {
        wide_[block].Fill(panel, Packed(slabs, block));
      }
    }
  }

  template <int kRows>
  HWY_INLINE void Multiply(const Input* inputs, float* sums) {
    if (kRows > 1 || wide_) return MultiplyWide<kRows>(inputs, sums);
    for (int64_t panel = 0; panel < kPanels; ++panel) {
      MultiplyPacked(strip_.Panel<Slab>(panel), inputs, sums + panel * kPanelRows);
    }
  }

 private:
  using Block = typename Slab::Block;
  using WordTag = hn::RebindToUnsigned<IntTag>;
  using Words = hn::Vec<WordTag>;

  static constexpr WordTag kWords{};
  static constexpr bool kIsFp4 = std::is_same_v<Slab, Fp4Slab>;
  static constexpr int kLargestInput = 127;
  static constexpr unsigned kLargestQuant = kIsFp4 ? 2 * Slab::kZero : (1 << Block::kBits) - 1;
  static constexpr int kPartQuads = kBlockQuads / Slab::kParts;
  static constexpr int kBlockBytes = sizeof(Slab) / Slab::kBlocks;

  // This and WideBlock give the vector of a block's rows that starts at `lane`.
  struct PackedBlock {
    HWY_INLINE Words Quad(int quad, int lane) const
      requires(Block::kBits == 8)
    {
      return hn::Xor(hn::LoadU(kWords, &slab.blocks[index].planes[quad][lane]),
                     hn::Set(kWords, Block::kSigns));
    }

    HWY_INLINE Words Quad(int quad, int lane) const
      requires(Block::kBits < 8)
    {
      const auto& planes = slab.blocks[index].planes;
      const Words low =
          hn::And(hn::ShiftRightSame(hn::LoadU(kWords, &planes[Block::LowPlane(quad)][lane]),
                                     Block::LowShift(quad)),
                  hn::Set(kWords, Block::kLowMask));
      if constexpr (kIsFp4) {
        const hn::Repartition<uint8_t, WordTag> bytes;
        return hn::TableLookupBytes(hn::LoadDup128(bytes, Slab::kQuants), low);
      } else if constexpr (Block::kHighBits == 0) {
        return low;
      } else {
        const Words high = hn::LoadU(kWords, &planes[Block::HighPlane(quad)][lane]);
        const int shift = Block::HighShift(quad) - 4;
        return hn::OrAnd(
            low, shift < 0 ? hn::ShiftLeftSame(high, -shift) : hn::ShiftRightSame(high, shift),
            hn::Set(kWords, Block::kHighMask << 4));
      }
    }

    HWY_INLINE Floats Scale(int part, int lane) const {
      if constexpr (kIsFp4) {
        // An exponent of 0 gives 0 here, in place of a scale too small to be a normal float.
        const auto exponents = hn::LoadU(hn::Rebind<uint8_t, WordTag>(), &slab.exponents[lane]);
        return hn::Mul(hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::PromoteTo(kWords, exponents))),
                       hn::Set(kFloats, 0.5F));
      } else if constexpr (Slab::kBlocks == 1) {
        return LoadHalves(&slab.scales[lane]);
      } else {
        return Times(&slab.scales[lane], &slab.scale_factors[index * Slab::kParts + part][lane]);
      }
    }

    HWY_INLINE Floats Minimum(int lane) const {
      return Times(&slab.minimums[lane], &slab.minimum_factors[index][lane]);
    }

    const Slab& slab;
    int64_t index;
  };

  // A block of a whole strip.
  struct WideBlock {
    HWY_INLINE void Fill(int panel, const PackedBlock& packed) {
      HWY_UNROLL(1)
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        const int64_t row = panel * kPanelRows + lane;
        HWY_UNROLL(8)
        for (int quad = 0; quad < kBlockQuads; ++quad) {
          hn::StoreU(packed.Quad(quad, lane), kWords, &quads[quad][row]);
        }
        HWY_UNROLL(2)
        for (int part = 0; part < Slab::kParts; ++part) {
          hn::StoreU(packed.Scale(part, lane), kFloats, &scales[part][row]);
        }
        if constexpr (Slab::kHasMinimums) {
          hn::StoreU(packed.Minimum(lane), kFloats, &scales[Slab::kParts][row]);
        }
      }
    }

    HWY_INLINE Words Quad(int quad, int lane) const {
      return hn::LoadU(kWords, &quads[quad][lane]);
    }
    HWY_INLINE Floats Scale(int part, int lane) const {
      return hn::LoadU(kFloats, &scales[part][lane]);
    }
    HWY_INLINE Floats Minimum(int lane) const { return Scale(Slab::kParts, lane); }

    uint32_t quads[kBlockQuads][kStripRows];
    float scales[Slab::kParts + (Slab::kHasMinimums ? 1 : 0)][kStripRows];
  };
  static_assert(sizeof(WideBlock) <= kStripRows * kInputColumns * sizeof(int16_t));

  static HWY_INLINE Floats Times(const uint16_t* halves, const int8_t* factors) {
    const Ints wide = hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<int8_t, IntTag>(), factors));
    return hn::Mul(LoadHalves(halves), hn::ConvertTo(kFloats, wide));
  }

  // Also fetches the weights that follow it.
  static HWY_INLINE PackedBlock Packed(const Slab* slabs, uint64_t block) {
    PrefetchBytes<kBlockBytes>(reinterpret_cast<const std::byte*>(slabs) + block * kBlockBytes +
                               kPrefetchBytes);
    return {slabs[block / Slab::kBlocks], static_cast<int64_t>(block % Slab::kBlocks)};
  }

  // Sums for `kRows` tokens and `kWidth` vectors of outputs.
  template <int kRows, int kWidth>
  class Sums {
   public:
    HWY_INLINE Sums() {
      HWY_UNROLL(24)
      for (Floats& sum : sums_) sum = hn::Zero(kFloats);
    }

    template <typename Weights>
    HWY_INLINE void AddBlock(const Weights& weights, const Input* inputs) {
      HWY_UNROLL(2)
      for (int part = 0; part < Slab::kParts; ++part) {
        Ints dots[kSize];
        Dots(weights, part, inputs, dots);
        HWY_UNROLL(24)
        for (int i = 0; i < kSize; ++i) {
          const Input& input = inputs[i / kWidth];
          const int lane = i % kWidth * kLanes;
          const Floats scale = hn::Mul(weights.Scale(part, lane), hn::Set(kFloats, input.scale));
          sums_[i] = hn::MulAdd(hn::ConvertTo(kFloats, dots[i]), scale, sums_[i]);
          if constexpr (Slab::kHasMinimums) {
            sums_[i] =
                hn::NegMulAdd(weights.Minimum(lane), hn::Set(kFloats, input.total), sums_[i]);
          }
        }
      }
    }

    HWY_INLINE void Store(float* to) const {
      HWY_UNROLL(24)
      for (int64_t i = 0; i < kSize; ++i) hn::StoreU(sums_[i], kFloats, to + i * kLanes);
    }

   private:
    static constexpr int kSize = kRows * kWidth;

    // Calls `step(sum, quads so far, weights, inputs)` for each quad of a part, and each sum.
    template <typename Weights, typename Step>
    static HWY_INLINE void ForEachQuad(const Weights& weights, int part, const Input* inputs,
                                       const Step& step) {
      const hn::Repartition<uint8_t, IntTag> unsigned_bytes;
      const hn::Repartition<int8_t, IntTag> signed_bytes;
      HWY_UNROLL(8)
      for (int done = 0; done < kPartQuads; ++done) {
        const int quad = part * kPartQuads + done;
        Words quants[kWidth];
        HWY_UNROLL(4)
        for (int v = 0; v < kWidth; ++v) quants[v] = weights.Quad(quad, v * kLanes);
        HWY_UNROLL(24)
        for (int i = 0; i < kSize; ++i) {
          step(i, done, hn::BitCast(unsigned_bytes, quants[i % kWidth]),
               hn::BitCast(signed_bytes, hn::Set(kInts, inputs[i / kWidth].quads[quad])));
        }
      }
    }

    template <typename Weights>
    static HWY_INLINE void Dots(const Weights& weights, int part, const Input* inputs, Ints* dots) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
      // VNNI multiplies a quad, and adds it up in 32 bits.
      const auto step = [&](int i, int done, auto quants, auto input) HWY_ATTR
          __attribute__((always_inline)) {
            const Ints dot = done == 0 ? Start(inputs[i / kWidth], part) : dots[i];
            dots[i] = InOrder(hn::SumOfMulQuadAccumulate(kInts, quants, input, dot));
          };
#else
      // Pairs are multiplied and added up in 16 bits, for as many quads as cannot overflow them.
      constexpr int kRunQuads = std::bit_floor(INT16_MAX / (2 * kLargestInput * kLargestQuant));
      static_assert(kPartQuads % kRunQuads == 0);
      const hn::Repartition<int16_t, IntTag> shorts;
      hn::Vec<decltype(shorts)> runs[kSize];
      const auto step = [&](int i, int done, auto quants, auto input) HWY_ATTR
          __attribute__((always_inline)) {
            const auto pairs = hn::SatWidenMulPairwiseAdd(shorts, quants, input);
            runs[i] = InOrder(done % kRunQuads == 0 ? pairs : hn::Add(runs[i], pairs));
            if ((done + 1) % kRunQuads != 0) return;
            dots[i] = hn::Add(done < kRunQuads ? Start(inputs[i / kWidth], part) : dots[i],
                              hn::WidenMulPairwiseAdd(kInts, runs[i], hn::Set(shorts, 1)));
          };
#endif
      ForEachQuad(weights, part, inputs, step);
    }

    Floats sums_[kSize];
  };

  HWY_NOINLINE void MultiplyPacked(const Slab* slabs, const Input* inputs, float* to) const {
    Sums<1, kVectors> sums;
    for (int64_t block = 0; block < blocks_; ++block, inputs += kTokens) {
      sums.AddBlock(Packed(slabs, block), inputs);
    }
    sums.Store(to);
  }

  template <int kRows>
  HWY_NOINLINE void MultiplyWide(const Input* inputs, float* to) {
    const std::byte* ahead = strip_.NextToPrefetch();
    Sums<kRows, kStripVectors> sums;
    for (int64_t block = 0; block < blocks_; ++block, inputs += kTokens) {
      if (ahead) PrefetchBytes<kBlockBytes>(ahead + block * kBlockBytes);
      sums.AddBlock(wide_[block], inputs);
    }
    sums.Store(to);
  }

  static HWY_INLINE Ints Start(const Input& input, int part) {
    return Slab::kZero == 0 ? hn::Zero(kInts) : hn::Set(kInts, input.starts[part]);
  }

  Strip strip_;
  int64_t blocks_;
  WideBlock* wide_ = nullptr;
};

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
