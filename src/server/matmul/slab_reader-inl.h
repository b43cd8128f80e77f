// A slab's quants and scales as vectors: straight from the packed weights, or from a copy that is
// unpacked once for many tokens. Compiled once for each instruction set.
//
// Each function gives the vector of rows that starts at `lane`.
#if defined(KVKEEP_KERNELS_SLAB_READER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_SLAB_READER_INL_H
#undef KVKEEP_KERNELS_SLAB_READER_INL_H
#else
#define KVKEEP_KERNELS_SLAB_READER_INL_H
#endif

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "server/matmul/panel.h"
#include "server/matmul/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

using WordTag = hn::RebindToUnsigned<IntTag>;
using Words = hn::Vec<WordTag>;
inline constexpr WordTag kWords;
inline constexpr hn::Repartition<int16_t, IntTag> kShorts;

template <typename Slab>
inline constexpr int64_t kBlockBytes = sizeof(Slab) / Slab::kBlocks;

template <typename Slab>
class PackedSlab {
 public:
  explicit PackedSlab(const Slab& slab) : slab_(slab) {}

  HWY_INLINE Words Quad(int64_t block, int quad, int lane) const {
    using Block = typename Slab::Block;
    const auto& planes = slab_.blocks[block].planes;
    if constexpr (Block::kBits == 8) {
      return hn::LoadU(kWords, &planes[quad][lane]);
    } else {
      const Words low = hn::And(
          Shift(hn::LoadU(kWords, &planes[Block::LowPlane(quad)][lane]), Block::LowShift(quad)),
          hn::Set(kWords, Block::kLowMask));
      if constexpr (kIsFp4) {
        const hn::Repartition<uint8_t, WordTag> bytes;
        return hn::TableLookupBytes(hn::LoadDup128(bytes, Slab::kQuants), low);
      } else if constexpr (Block::kHighBits == 0) {
        return low;
      } else {
        const Words high = hn::LoadU(kWords, &planes[Block::HighPlane(quad)][lane]);
        return hn::OrAnd(low, Shift(high, Block::HighShift(quad) - 4),
                         hn::Set(kWords, Block::kHighMask << 4));
      }
    }
  }

  HWY_INLINE Floats Scale(int lane) const {
    if constexpr (kIsFp4) {
      // An exponent of 0 gives 0 here, in place of a scale too small to be a normal float.
      const auto exponents = hn::LoadU(hn::Rebind<uint8_t, WordTag>(), &slab_.exponents[lane]);
      return hn::Mul(hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::PromoteTo(kWords, exponents))),
                     hn::Set(kFloats, 0.5F));
    } else {
      return LoadHalves(&slab_.scales[lane]);
    }
  }

  // The rest is for K-quants.

  HWY_INLINE Floats Minimum(int lane) const { return LoadHalves(&slab_.minimums[lane]); }

  // A part's factor, in each 16 bits where DotQuads leaves a sum.
  HWY_INLINE Words Factor(int64_t part, int lane) const {
    const Words factor = Widen(&slab_.scale_factors[part][lane]);
    if constexpr (kHasVnni) return hn::And(factor, hn::Set(kWords, 0xFFFF));
    return hn::BitCast(kWords, hn::DupEven(hn::BitCast(kShorts, factor)));
  }

  // What multiplies the sums of the activations in two neighbouring parts, in 16 bits each.
  HWY_INLINE Words OffsetFactors(int64_t pair, int lane) const {
    const auto factor = [&](int64_t part) HWY_ATTR {
      if constexpr (Slab::kHasMinimums) return Widen(&slab_.minimum_factors[part][lane]);
      return Widen(&slab_.scale_factors[part][lane]);
    };
    return hn::OrAnd(hn::ShiftLeft<16>(factor(2 * pair + 1)), factor(2 * pair),
                     hn::Set(kWords, 0xFFFF));
  }

 private:
  static constexpr bool kIsFp4 = std::is_same_v<Slab, Fp4Slab>;

  static HWY_INLINE Words Shift(Words words, int right) {
    return right < 0 ? hn::ShiftLeftSame(words, -right) : hn::ShiftRightSame(words, right);
  }
  static HWY_INLINE Words Widen(const int8_t* from) {
    return hn::BitCast(kWords, hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<int8_t, IntTag>(), from)));
  }
  static HWY_INLINE Floats LoadHalves(const uint16_t* from) {
    return LoadAsFloats(reinterpret_cast<const hwy::float16_t*>(from));
  }

  const Slab& slab_;
};

// The same for a slab of each of `kCount` panels, which have 16 lanes each. Reading quads
// prefetches what follows them, a line of each panel in turn: one such stream gets three quarters
// of a Zen 3's memory bandwidth, and it takes four to get all.
template <typename Slab, size_t kCount>
class FarSlabs {
 public:
  HWY_INLINE FarSlabs(const std::array<const std::byte*, kCount>& panels, int64_t index) {
    HWY_UNROLL(4)
    for (size_t i = 0; i < kCount; ++i)
      slabs_[i] = reinterpret_cast<const Slab*>(panels[i]) + index;
  }

  HWY_INLINE Words Quad(int64_t block, int quad, int lane) const {
    constexpr int64_t kLines = hwy::DivCeil(kBlockBytes<Slab>, 64);
    const auto* ahead =
        reinterpret_cast<const std::byte*>(&Of(lane)) + block * kBlockBytes<Slab> + kAheadBytes;
    if (lane % kPanelRows == 0) {
      HWY_UNROLL(2)
      for (int64_t line = quad * kLines / kBlockQuads; line < (quad + 1) * kLines / kBlockQuads;
           ++line) {
        hwy::Prefetch(ahead + line * 64);
      }
    }
    return PackedSlab(Of(lane)).Quad(block, quad, lane % kPanelRows);
  }
  HWY_INLINE Floats Scale(int lane) const { return PackedSlab(Of(lane)).Scale(lane % kPanelRows); }
  HWY_INLINE Floats Minimum(int lane) const {
    return PackedSlab(Of(lane)).Minimum(lane % kPanelRows);
  }
  HWY_INLINE Words Factor(int64_t part, int lane) const {
    return PackedSlab(Of(lane)).Factor(part, lane % kPanelRows);
  }
  HWY_INLINE Words OffsetFactors(int64_t pair, int lane) const {
    return PackedSlab(Of(lane)).OffsetFactors(pair, lane % kPanelRows);
  }

 private:
  // From the quads, which lie behind a slab's scales.
  static constexpr int64_t kAheadBytes = offsetof(Slab, blocks) + 384;

  HWY_INLINE const Slab& Of(int lane) const { return *slabs_[lane / kPanelRows]; }

  const Slab* slabs_[kCount];
};

// The same for a slab of each of a strip's panels.
template <typename Slab>
class WideSlab {
 public:
  // Calls `prefetch` for each block.
  HWY_INLINE void Fill(int panel, PackedSlab<Slab> packed, Prefetcher& prefetch) {
    for (int64_t block = 0; block < Slab::kBlocks; ++block) {
      prefetch();
      HWY_UNROLL(1)
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        HWY_UNROLL(8)
        for (int quad = 0; quad < kBlockQuads; ++quad) {
          hn::StoreU(packed.Quad(block, quad, lane), kWords,
                     &quads_[block][quad][panel * kPanelRows + lane]);
        }
      }
    }
    HWY_UNROLL(1)
    for (int lane = 0; lane < kPanelRows; lane += kLanes) {
      const int64_t row = panel * kPanelRows + lane;
      hn::StoreU(packed.Scale(lane), kFloats, &scales_[0][row]);
      if constexpr (Slab::kHasMinimums) hn::StoreU(packed.Minimum(lane), kFloats, &scales_[1][row]);
      if constexpr (kFactors > 0) {
        for (int64_t part = 0; part < kFactors; ++part) {
          hn::StoreU(packed.Factor(part, lane), kWords, &factors_[part][row]);
        }
        for (int64_t pair = 0; pair < kFactors / 2; ++pair) {
          hn::StoreU(packed.OffsetFactors(pair, lane), kWords, &factors_[kFactors + pair][row]);
        }
      }
    }
  }

  HWY_INLINE Words Quad(int64_t block, int quad, int lane) const {
    return hn::LoadU(kWords, &quads_[block][quad][lane]);
  }
  HWY_INLINE Floats Scale(int lane) const { return hn::LoadU(kFloats, &scales_[0][lane]); }
  HWY_INLINE Floats Minimum(int lane) const { return hn::LoadU(kFloats, &scales_[1][lane]); }
  HWY_INLINE Words Factor(int64_t part, int lane) const {
    return hn::LoadU(kWords, &factors_[part][lane]);
  }
  HWY_INLINE Words OffsetFactors(int64_t pair, int lane) const {
    return Factor(kFactors + pair, lane);
  }

 private:
  static constexpr int kFactors = Slab::kBlocks == 1 ? 0 : Slab::kBlocks * Slab::kParts;

  uint32_t quads_[Slab::kBlocks][kBlockQuads][kStripRows];
  float scales_[Slab::kHasMinimums ? 2 : 1][kStripRows];
  uint32_t factors_[std::max(1, kFactors * 3 / 2)][kStripRows];
};

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
