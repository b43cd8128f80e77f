// The layout of packed weights. Private to this folder.
//
// Rows are taken 16 at a time, as a panel, and the last panel is padded with zeros. Within a panel
// the row varies fastest, so each vector lane owns one output and no sum ever crosses lanes.
//
// A panel of floats is [column][row]. A quantised one is a run of slabs, each of which holds one
// GGUF block of each of the panel's rows. A slab has `kBlocks` blocks of 32 columns, and a block
// has `kParts` parts with a scale each. A weight is scale * (quant - kZero), less its block's
// minimum if `kHasMinimums`.
#pragma once

#include <cstdint>
#include <type_traits>

#include "server/matmul/packed_weights.h"

namespace kvkeep::kernels {

inline constexpr int64_t kPanelRows = 16;
// A kernel takes a strip of up to this many panels at a time.
inline constexpr int kMaxStripPanels = 2;
inline constexpr int64_t kBlockColumns = 32;

int64_t PanelBytes(const WeightShape& shape);

// A quad is the quants of four neighbouring columns, one in each byte of a word.
inline constexpr int kBlockQuads = kBlockColumns / 4;
inline constexpr uint32_t kEachByte = 0x01010101;

// The unsigned quants of one block. A shift and a mask bring out the same quad of every row.
template <int kQuantBits>
struct QuantPlanes {
  static constexpr int kBits = kQuantBits;
  static constexpr int kHighBits = kBits - 4;
  static constexpr uint32_t kLowMask = 15 * kEachByte;
  static constexpr uint32_t kHighMask = ((1 << kHighBits) - 1) * kEachByte;

  // Where a quad's low four bits are, and where the rest.
  static constexpr int LowPlane(int quad) { return quad / 2; }
  static constexpr int LowShift(int quad) { return quad % 2 * 4; }
  static constexpr int HighPlane(int quad) { return 4 + quad * kHighBits / 8; }
  static constexpr int HighShift(int quad) { return quad * kHighBits % 8; }

  uint32_t planes[kBits][kPanelRows];
};

// Whole bytes, with a plane for each quad. A quant is GGUF's signed byte plus 128.
struct QuantBytes {
  static constexpr int kBits = 8;
  static constexpr uint32_t kSigns = 0x80 * kEachByte;

  uint32_t planes[kBlockQuads][kPanelRows];
};

// Q4_0, Q5_0 and Q8_0.
template <int kBits>
struct PlainSlab {
  using Block = std::conditional_t<kBits == 8, QuantBytes, QuantPlanes<kBits>>;
  static constexpr int kBlocks = 1;
  static constexpr int kParts = 1;
  static constexpr int kZero = 1 << (kBits - 1);
  static constexpr bool kHasMinimums = false;

  uint16_t scales[kPanelRows];  // 16-bit floats, as in the other slabs.
  Block blocks[kBlocks];
};

using Q8Slab = PlainSlab<8>;

// MXFP4. A code stands for the quant at its place in `kQuants`.
struct Fp4Slab {
  using Block = QuantPlanes<4>;
  static constexpr int kBlocks = 1;
  static constexpr int kParts = 1;
  static constexpr int kZero = 12;
  static constexpr bool kHasMinimums = false;
  alignas(16) static constexpr uint8_t kQuants[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                      12, 11, 10, 9,  8,  6,  4,  0};

  uint8_t exponents[kPanelRows];  // The scale is 2^(exponent - 128).
  Block blocks[kBlocks];
};

// Q4_K and Q5_K. GGUF's 6-bit factors get a byte each.
template <int kBits>
struct MinimumsSlab {
  using Block = QuantPlanes<kBits>;
  static constexpr int kBlocks = 8;
  static constexpr int kParts = 1;
  static constexpr int kZero = 0;
  static constexpr bool kHasMinimums = true;

  uint16_t scales[kPanelRows];
  uint16_t minimums[kPanelRows];
  int8_t scale_factors[kBlocks][kPanelRows];
  int8_t minimum_factors[kBlocks][kPanelRows];
  Block blocks[kBlocks];
};

// Q6_K.
struct SixBitSlab {
  using Block = QuantPlanes<6>;
  static constexpr int kBlocks = 8;
  static constexpr int kParts = 2;
  static constexpr int kZero = 32;
  static constexpr bool kHasMinimums = false;

  uint16_t scales[kPanelRows];
  int8_t scale_factors[kBlocks * kParts][kPanelRows];
  Block blocks[kBlocks];
};

}  // namespace kvkeep::kernels
