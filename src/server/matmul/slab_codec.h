// From GGUF's rows of quantised weights to slabs, and from slabs to floats. Private to this folder.
#pragma once

#include <hwy/base.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "server/matmul/panel.h"

namespace kvkeep::kernels {
namespace slab_codec {

static_assert(std::endian::native == std::endian::little);

template <typename T>
T Take(const std::byte*& source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  source += sizeof(T);
  return value;
}

template <int kBytes>
using Words = std::array<uint32_t, kBytes / 4>;

// `low(quad)` and `high(quad)` have that quad's low four bits, and the rest, at the foot of each
// byte.
template <typename Block, typename Low, typename High>
void PutBlock(Block& block, int64_t lane, const Low& low, const High& high) {
  uint32_t planes[Block::kBits] = {};
  HWY_UNROLL(8)
  for (int quad = 0; quad < kBlockQuads; ++quad) {
    planes[Block::LowPlane(quad)] |= (low(quad) & Block::kLowMask) << Block::LowShift(quad);
    if constexpr (Block::kHighBits > 0) {
      planes[Block::HighPlane(quad)] |= (high(quad) & Block::kHighMask) << Block::HighShift(quad);
    }
  }
  for (int plane = 0; plane < Block::kBits; ++plane) block.planes[plane][lane] = planes[plane];
}

template <typename Block>
uint32_t QuadOf(const Block& block, int64_t lane, int quad) {
  const uint32_t low = block.planes[Block::LowPlane(quad)][lane] >> Block::LowShift(quad);
  uint32_t high = 0;
  if constexpr (Block::kHighBits > 0) {
    high = block.planes[Block::HighPlane(quad)][lane] >> Block::HighShift(quad);
  }
  return (low & Block::kLowMask) | (high & Block::kHighMask) << 4;
}

inline uint32_t QuadOf(const QuantBytes& block, int64_t lane, int quad) {
  return block.planes[quad][lane];
}

// The scale, then each column's byte.
inline void TakeSlabRow(const std::byte*& source, int64_t lane, Q8Slab& slab) {
  slab.scales[lane] = Take<uint16_t>(source);
  for (auto& plane : slab.blocks[0].planes)
    plane[lane] = Take<uint32_t>(source) ^ QuantBytes::kSigns;
}

// The scale; for Q5_0, each column's fifth bit; then columns i and 16 + i in byte i.
template <int kBits>
void TakeSlabRow(const std::byte*& source, int64_t lane, PlainSlab<kBits>& slab) {
  constexpr uint32_t kBitsToBytes = 0x00204081;  // Moves bit i of four to the foot of byte i.
  slab.scales[lane] = Take<uint16_t>(source);
  const uint32_t fifths = kBits == 5 ? Take<uint32_t>(source) : 0;
  const auto nibbles = Take<Words<16>>(source);
  PutBlock(
      slab.blocks[0], lane, [&](int quad) { return nibbles[quad % 4] >> quad / 4 * 4; },
      [&](int quad) { return (fifths >> 4 * quad & 15) * kBitsToBytes; });
}

// As Q4_0, with an exponent for a scale.
inline void TakeSlabRow(const std::byte*& source, int64_t lane, Fp4Slab& slab) {
  slab.exponents[lane] = Take<uint8_t>(source);
  const auto nibbles = Take<Words<16>>(source);
  const auto codes = [&](int quad) { return nibbles[quad % 4] >> quad / 4 * 4; };
  PutBlock(slab.blocks[0], lane, codes, codes);
}

// The scale and the minimum; their 6-bit factors; for Q5_K, 32 bytes whose bit b is of block b;
// then two blocks in each 32 bytes.
template <int kBits>
void TakeSlabRow(const std::byte*& source, int64_t lane, MinimumsSlab<kBits>& slab) {
  slab.scales[lane] = Take<uint16_t>(source);
  slab.minimums[lane] = Take<uint16_t>(source);
  const auto factors = Take<std::array<uint8_t, 12>>(source);
  for (int i = 0; i < 4; ++i) {
    const auto split = [&](int low, int donor) { return (low & 15) | factors[donor] >> 6 << 4; };
    slab.scale_factors[i][lane] = static_cast<int8_t>(factors[i] & 63);
    slab.minimum_factors[i][lane] = static_cast<int8_t>(factors[4 + i] & 63);
    slab.scale_factors[4 + i][lane] = static_cast<int8_t>(split(factors[8 + i], i));
    slab.minimum_factors[4 + i][lane] = static_cast<int8_t>(split(factors[8 + i] >> 4, 4 + i));
  }
  const auto fifths = kBits == 5 ? Take<Words<32>>(source) : Words<32>();
  const auto nibbles = Take<Words<128>>(source);
  for (int block = 0; block < slab.kBlocks; ++block) {
    PutBlock(
        slab.blocks[block], lane,
        [&](int quad) { return nibbles[block / 2 * kBlockQuads + quad] >> block % 2 * 4; },
        [&](int quad) { return fifths[quad] >> block; });
  }
}

// Low bits, with four blocks in each 64 bytes; high bits, with four in each 32; the factors; and
// the scale.
inline void TakeSlabRow(const std::byte*& source, int64_t lane, SixBitSlab& slab) {
  const auto nibbles = Take<Words<128>>(source);
  const auto tops = Take<Words<64>>(source);
  for (auto& factors : slab.scale_factors) factors[lane] = Take<int8_t>(source);
  slab.scales[lane] = Take<uint16_t>(source);
  for (int block = 0; block < SixBitSlab::kBlocks; ++block) {
    const int half = block / 4;
    const int place = block % 4;
    PutBlock(
        slab.blocks[block], lane,
        [&](int quad) {
          return nibbles[(2 * half + place % 2) * kBlockQuads + quad] >> place / 2 * 4;
        },
        [&](int quad) { return tops[half * kBlockQuads + quad] >> 2 * place; });
  }
}

inline float Widen(uint16_t half) {
  return hwy::F32FromF16(hwy::BitCastScalar<hwy::float16_t>(half));
}

}  // namespace slab_codec

template <typename Slab>
void PackSlabRow(const std::byte* source, int64_t columns, int64_t lane, std::byte* panel) {
  auto* slab = reinterpret_cast<Slab*>(panel);
  for (int64_t column = 0; column < columns; column += Slab::kBlocks * kBlockColumns) {
    slab_codec::TakeSlabRow(source, lane, *slab++);
  }
}

// Every product here is exact, so it does not matter whether one is fused with the subtraction.
template <typename Slab>
void UnpackSlabRow(const std::byte* panel, int64_t columns, int64_t lane, float* values) {
  constexpr bool kIsFp4 = std::is_same_v<Slab, Fp4Slab>;
  constexpr int kSlabQuads = Slab::kBlocks * kBlockQuads;
  for (int64_t index = 0; index < columns / 4; ++index) {
    const Slab& slab = reinterpret_cast<const Slab*>(panel)[index / kSlabQuads];
    const auto quad = static_cast<int>(index % kSlabQuads);
    const int block = quad / kBlockQuads;
    float scale = 0;
    float minimum = 0;
    if constexpr (kIsFp4) {
      scale = std::ldexp(1.0F, slab.exponents[lane] - 128);
    } else {
      scale = slab_codec::Widen(slab.scales[lane]);
    }
    if constexpr (Slab::kBlocks > 1) {
      const int64_t part = quad * Slab::kParts / kBlockQuads;
      scale *= slab.scale_factors[part][lane];
    }
    if constexpr (Slab::kHasMinimums) {
      minimum = slab_codec::Widen(slab.minimums[lane]) * slab.minimum_factors[block][lane];
    }
    const uint32_t word = slab_codec::QuadOf(slab.blocks[block], lane, quad % kBlockQuads);
    for (const uint8_t code : std::bit_cast<std::array<uint8_t, 4>>(word)) {
      const int quant = kIsFp4 ? Fp4Slab::kQuants[code] : code;
      *values++ = scale * static_cast<float>(quant - Slab::kZero) - minimum;
    }
  }
}

}  // namespace kvkeep::kernels
