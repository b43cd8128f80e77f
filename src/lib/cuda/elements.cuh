// Reads and writes the elements of an engine's tensors, whatever their type.
#pragma once

#include <bit>
#include <cstdint>

#include "kvkeep/tensor.h"
#include "lib/cuda/ptx.cuh"

namespace kvkeep::cuda {

template <typename Void>
__device__ int64_t VectorStart(const BasicTensor<Void>& tensor, int64_t row, int64_t head) {
  return row * tensor.row_stride + head * tensor.head_stride;
}

__device__ inline float LoadElement(const InputTensor& tensor, int64_t index) {
  if (tensor.type == ElementType::kFloat32) return static_cast<const float*>(tensor.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(tensor.data)[index];
  return tensor.type == ElementType::kFloat16 ? ptx::HalfToFloat(bits)
                                              : std::bit_cast<float>(uint32_t{bits} << 16);
}

__device__ inline uint16_t ToHalf(float x) { return static_cast<uint16_t>(ptx::PackHalves(x, 0)); }

// Rounds to the nearest.
__device__ inline void StoreElement(const OutputTensor& tensor, int64_t index, float x) {
  if (tensor.type == ElementType::kFloat32) {
    static_cast<float*>(tensor.data)[index] = x;
  } else {
    static_cast<uint16_t*>(tensor.data)[index] =
        tensor.type == ElementType::kFloat16 ? ToHalf(x) : ptx::FloatToBFloat(x);
  }
}

}  // namespace kvkeep::cuda
