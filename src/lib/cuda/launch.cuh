// What every kernel uses: constants, integer arithmetic and the launch.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "lib/attention/page_tile.h"

namespace kvkeep::cuda {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;
// Kernels index with 32 bits where they can, since 64 take two registers.
inline constexpr int kTileTokens = kernels::kTileTokens;

// std::min and std::max take references, which a kernel cannot have to a constant.
template <typename T>
__host__ __device__ constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
__host__ __device__ constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
__host__ __device__ constexpr T DivideUp(T count, T unit) {
  return (count + unit - 1) / unit;
}

// A call, where <<< >>> would be syntax, so that plain C++ can compile it.
template <typename Arguments>
cudaError_t Launch(void (*kernel)(Arguments), dim3 blocks, int threads, int shared_bytes,
                   cudaStream_t stream, const Arguments& arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments);
}

}  // namespace kvkeep::cuda
