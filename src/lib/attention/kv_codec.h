// The lossy types' codes and scales: an element is its code's value times its vector's scale. Needs
// only the standard library, and gives the same bytes on any processor if products are not fused.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "kvkeep/kv_format.h"

// Marks code that the CPU and CUDA kernels share.
#ifdef __CUDACC__
#define KVKEEP_HOST_DEVICE __host__ __device__
#define KVKEEP_UNROLL
#else
#define KVKEEP_HOST_DEVICE
// For a short loop inside one that is to be vectorised.
#define KVKEEP_UNROLL _Pragma("GCC unroll 8")
#endif

namespace kvkeep::kernels {

inline constexpr float kLargestHalf = 65504;
inline constexpr float kLargestFp8 = 448;
inline constexpr float kLargestInt8 = 127;

// Whatever is stored must be finite: attention gives weight 0 to tokens that only a neighbouring
// query sees, and that has to add nothing.
KVKEEP_HOST_DEVICE inline float Storable(float x) {
  if (x > kLargestHalf) return kLargestHalf;
  if (x < -kLargestHalf) return -kLargestHalf;
  return x >= -kLargestHalf ? x : 0;  // Not so for NaN.
}

// From here on, a float rounds to an infinite half.
inline constexpr float kHalfOverflow = 65520;

// Whether Storable(x) is a mere stand-in for x: true of NaN too.
KVKEEP_HOST_DEVICE inline bool Overflows(float x) { return !(fabsf(x) < kHalfOverflow); }

// To the nearest integer, ties to even, for magnitudes below 2^22.
KVKEEP_HOST_DEVICE inline float RoundToInteger(float x) { return (x + 0x1.8p23F) - 0x1.8p23F; }

// A scale is a bfloat16.
using ScaleBits = uint16_t;

KVKEEP_HOST_DEVICE inline float DecodeScale(ScaleBits bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// So that a softmax weight times a scale never underflows.
inline constexpr float kLeastScale = 0x1p-40F;

// Rounds up, and to no less than kLeastScale.
KVKEEP_HOST_DEVICE inline ScaleBits EncodeScale(float scale) {
  // A copy, since bit_cast takes a reference, and device code may have none to a host constant.
  const float raised = scale > kLeastScale ? scale : kLeastScale;
  return (std::bit_cast<uint32_t>(raised) + 0xFFFF) >> 16;
}

// E4M3, to the nearest. It saturates, so the code for NaN is never made.
KVKEEP_HOST_DEVICE inline uint8_t EncodeFp8(float x) {
  const uint32_t sign = std::bit_cast<uint32_t>(x) >> 24 & 0x80;
  const float magnitude = fabsf(x) < kLargestFp8 ? fabsf(x) : kLargestFp8;
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  const uint32_t normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const uint32_t subnormal = static_cast<int32_t>(RoundToInteger(magnitude * 0x1p9F));
  return sign | (magnitude < 0x1p-6F ? subnormal : normal);
}

KVKEEP_HOST_DEVICE inline float DecodeFp8(uint8_t code) {
  const uint32_t bits = code & 0x7F;
  const float magnitude = bits < 8 ? static_cast<float>(bits) * 0x1p-9F
                                   : std::bit_cast<float>((bits + ((127 - 7) << 3)) << 20);
  return (code & 0x80) != 0 ? -magnitude : magnitude;
}

// An int4 code is a sign bit over a rank. The ranks' levels are those with the least squared error
// for a Gaussian of deviation kInt4Deviation, rounded so that they fit an int8.
inline constexpr int32_t kInt4Ranks = 8;
inline constexpr float kInt4Deviation = 46.5F;

KVKEEP_HOST_DEVICE constexpr int32_t Int4Level(int32_t rank) {
  constexpr uint64_t kLevels = 0x7F'60'4B'3A'2C'1F'12'06;  // 6, 18, 31, 44, 58, 75, 96, 127
  return static_cast<int32_t>(kLevels >> (8 * rank) & 0xFF);
}

// Midway between a rank's level and the one below.
KVKEEP_HOST_DEVICE constexpr float Int4Threshold(int32_t rank) {
  return 0.5F * static_cast<float>(Int4Level(rank - 1) + Int4Level(rank));
}

// All ones if `magnitude` is nearer to `rank` than to the rank below, or else 0. It subtracts the
// bits, because a compiler turns a series of comparisons into branches.
KVKEEP_HOST_DEVICE inline int32_t ReachesInt4Rank(float magnitude, int32_t rank) {
  return (std::bit_cast<int32_t>(Int4Threshold(rank)) - std::bit_cast<int32_t>(magnitude)) >> 31;
}

KVKEEP_HOST_DEVICE inline uint8_t EncodeInt4(float x) {
  int32_t code = x < 0 ? kInt4Ranks : 0;
  KVKEEP_UNROLL
  for (int32_t rank = 1; rank < kInt4Ranks; ++rank) code -= ReachesInt4Rank(fabsf(x), rank);
  return code;
}

KVKEEP_HOST_DEVICE constexpr int8_t DecodeInt4(uint8_t code) {
  const int32_t level = Int4Level(code % kInt4Ranks);
  return static_cast<int8_t>(code < kInt4Ranks ? level : -level);
}

// `x` is an element over its vector's scale.
KVKEEP_HOST_DEVICE inline uint8_t EncodeElement(KvType type, float x) {
  if (type == KvType::kFp8) return EncodeFp8(x);
  if (type == KvType::kInt4) return EncodeInt4(x);
  return static_cast<uint8_t>(static_cast<int32_t>(RoundToInteger(x)));
}

// Of kQuantisedDimMultiple elements. Each type has a loop of its own, which can be vectorised.
KVKEEP_HOST_DEVICE inline void EncodeRun(KvType type, const float* elements, float inverse_scale,
                                         uint8_t* codes) {
  const auto encode = [&](KvType known) {
    for (int32_t i = 0; i < kQuantisedDimMultiple; ++i) {
      codes[i] = EncodeElement(known, elements[i] * inverse_scale);
    }
  };
  if (type == KvType::kFp8) return encode(KvType::kFp8);
  if (type == KvType::kInt4) return encode(KvType::kInt4);
  encode(KvType::kInt8);
}

KVKEEP_HOST_DEVICE inline float DecodeElement(KvType type, uint8_t code) {
  if (type == KvType::kFp8) return DecodeFp8(code);
  return type == KvType::kInt4 ? DecodeInt4(code) : static_cast<int8_t>(code);
}

// NaN if any is. Magnitudes are in the order of their bits, and integers' maxima can be vectorised.
KVKEEP_HOST_DEVICE inline float LargestMagnitude(const float* vector, int32_t dim) {
  int32_t largest = 0;
  for (int32_t i = 0; i < dim; ++i) {
    const int32_t bits = std::bit_cast<int32_t>(vector[i]) & 0x7FFFFFFF;
    largest = bits > largest ? bits : largest;
  }
  return std::bit_cast<float>(largest);
}

// A sum whose order lets it be vectorised.
struct LaneSum {
  float lanes[kQuantisedDimMultiple] = {};

  KVKEEP_HOST_DEVICE float Total() const {
    float total = 0;
    for (const float lane : lanes) total += lane;
    return total;
  }
};

// How well the levels that `vector * inverse_scale` rounds to can fit `vector`.
struct Int4Fit {
  float scale;      // The one with the least squared error.
  float explained;  // The squared norm of `vector`, less that error.
};

KVKEEP_HOST_DEVICE inline Int4Fit FitInt4(const float* vector, int32_t dim, float inverse_scale) {
  LaneSum products;
  LaneSum squares;
  for (int32_t first = 0; first < dim; first += kQuantisedDimMultiple) {
    for (int32_t i = 0; i < kQuantisedDimMultiple; ++i) {
      const float magnitude = fabsf(vector[first + i]);
      int32_t whole_level = Int4Level(0);
      KVKEEP_UNROLL
      for (int32_t rank = 1; rank < kInt4Ranks; ++rank) {
        whole_level += ReachesInt4Rank(magnitude * inverse_scale, rank) &
                       (Int4Level(rank) - Int4Level(rank - 1));
      }
      const auto level = static_cast<float>(whole_level);
      products.lanes[i] += level * magnitude;
      squares.lanes[i] += level * level;
    }
  }
  const float scale = products.Total() / squares.Total();
  return {scale, scale * products.Total()};
}

KVKEEP_HOST_DEVICE inline float DeviationOf(const float* vector, int32_t dim) {
  LaneSum squares;
  for (int32_t first = 0; first < dim; first += kQuantisedDimMultiple) {
    for (int32_t i = 0; i < kQuantisedDimMultiple; ++i) {
      squares.lanes[i] += vector[first + i] * vector[first + i];
    }
  }
  return sqrtf(squares.Total() / static_cast<float>(dim));
}

// A few scales are tried, around the one that a Gaussian would call for.
inline constexpr int32_t kInt4Tries = 8;

KVKEEP_HOST_DEVICE constexpr float Int4Stretch(int32_t attempt) {
  return 1 + 0.0625F * static_cast<float>(attempt - 3);
}

KVKEEP_HOST_DEVICE inline float Int4InverseScale(float deviation, int32_t attempt) {
  return kInt4Deviation / (deviation * Int4Stretch(attempt));
}

KVKEEP_HOST_DEVICE inline float Int4Scale(const float* vector, int32_t dim) {
  const float deviation = DeviationOf(vector, dim);
  if (deviation < kLeastScale) return 0;
  Int4Fit best{0, -1};
  for (int32_t attempt = 0; attempt < kInt4Tries; ++attempt) {
    const Int4Fit fit = FitInt4(vector, dim, Int4InverseScale(deviation, attempt));
    if (fit.explained > best.explained) best = fit;
  }
  return best.scale;
}

// For a vector of Storable elements.
KVKEEP_HOST_DEVICE inline ScaleBits ChooseScale(KvType type, const float* vector, int32_t dim) {
  if (type == KvType::kInt4) return EncodeScale(Int4Scale(vector, dim));
  const float largest = LargestMagnitude(vector, dim);
  return EncodeScale(largest / (type == KvType::kFp8 ? kLargestFp8 : kLargestInt8));
}

}  // namespace kvkeep::kernels
