// Turns codes into 16-bit floats, several at a time. Every code's value is one exactly, so these
// give just what kernels::DecodeElement does, over CodeUnit.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "lib/attention/kv_codec.h"
#include "lib/cuda/ptx.cuh"

namespace kvkeep::cuda {

// An E4M3 code is only shifted into place, which leaves its exponent 8 short.
__device__ inline float CodeUnit(KvType type) { return type == KvType::kFp8 ? 256 : 1; }

// Of two of a word's bytes, each an integer plus 128. Under 0x64, a byte b is the half 1024 + b.
__device__ inline uint32_t BiasedPair(uint32_t bytes, uint32_t first, uint32_t second) {
  return ptx::SubtractHalves(__byte_perm(bytes, 0x64, 0x4040 | first | second << 8), 0x64806480);
}

__device__ inline uint32_t Fp8Pair(uint32_t bytes, uint32_t first) {
  const uint32_t high_bytes = __byte_perm(bytes, 0, 0x0404 | first << 4 | (first + 1) << 12);
  return (high_bytes & 0x80008000) | (high_bytes >> 1 & 0x3F803F80);
}

// The values of four int4 codes from `first` on, each plus 128.
__host__ __device__ constexpr uint32_t BiasedLevels(uint32_t first) {
  uint32_t bytes = 0;
  for (uint32_t i = 0; i < 4; ++i) {
    bytes |= static_cast<uint32_t>(kernels::DecodeInt4(first + i) + 128) << (8 * i);
  }
  return bytes;
}

// The same for the four codes in a word's low half.
__device__ inline uint32_t LookUpInt4(uint32_t nibbles) {
  constexpr uint4 kTable{BiasedLevels(0), BiasedLevels(4), BiasedLevels(8), BiasedLevels(12)};
  const uint32_t ranks = nibbles & 0x7777;
  return __byte_perm(__byte_perm(kTable.x, kTable.y, ranks), __byte_perm(kTable.z, kTable.w, ranks),
                     0x3210 | (nibbles >> 1 & 0x4444));
}

__device__ inline uint4 UnpackBiased(uint32_t low, uint32_t high) {
  return {BiasedPair(low, 0, 1), BiasedPair(low, 2, 3), BiasedPair(high, 0, 1),
          BiasedPair(high, 2, 3)};
}

// Eight fp8 or int8 codes.
__device__ inline uint4 UnpackBytes(KvType type, uint2 codes) {
  if (type == KvType::kInt8) return UnpackBiased(codes.x ^ 0x80808080, codes.y ^ 0x80808080);
  return {Fp8Pair(codes.x, 0), Fp8Pair(codes.x, 2), Fp8Pair(codes.y, 0), Fp8Pair(codes.y, 2)};
}

// Eight int4 codes, in their order.
__device__ inline uint4 UnpackNibbles(uint32_t codes) {
  return UnpackBiased(LookUpInt4(codes), LookUpInt4(codes >> 16));
}

// Sixteen int4 codes: each byte's low one, and each byte's high one.
__device__ inline void UnpackNibblesApart(uint2 codes, uint4& low, uint4& high) {
  const uint4 bytes{LookUpInt4(codes.x), LookUpInt4(codes.x >> 16), LookUpInt4(codes.y),
                    LookUpInt4(codes.y >> 16)};
  low = {BiasedPair(bytes.x, 0, 2), BiasedPair(bytes.y, 0, 2), BiasedPair(bytes.z, 0, 2),
         BiasedPair(bytes.w, 0, 2)};
  high = {BiasedPair(bytes.x, 1, 3), BiasedPair(bytes.y, 1, 3), BiasedPair(bytes.z, 1, 3),
          BiasedPair(bytes.w, 1, 3)};
}

}  // namespace kvkeep::cuda
