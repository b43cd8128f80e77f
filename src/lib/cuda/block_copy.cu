#include <algorithm>

#include "lib/cuda/kernels.h"
#include "lib/cuda/launch.cuh"

namespace kvkeep::cuda {
namespace {

constexpr int kCopyThreads = 256;
constexpr int kCopyUnroll = 4;
constexpr int64_t kPieceBytes = int64_t{kCopyThreads} * kCopyUnroll * sizeof(uint4);

// It travels as the kernel's argument, which may take 4 KiB, and so needs no upload.
struct CopyBatch {
  BlockCopy copies[128];
};

// One thread block for each piece (x) of each copy (y).
__global__ void CopyKernel(const __grid_constant__ CopyBatch batch) {
  const BlockCopy& copy = batch.copies[blockIdx.y];
  const auto* from = reinterpret_cast<const uint4*>(copy.from);
  auto* to = reinterpret_cast<uint4*>(copy.to);
  const int64_t first = int64_t{blockIdx.x} * kCopyThreads * kCopyUnroll + threadIdx.x;
  const int64_t end = copy.bytes / sizeof(uint4);
  uint4 held[kCopyUnroll] = {};
#pragma unroll
  for (int64_t i = 0; i < kCopyUnroll; ++i) {
    const int64_t index = first + i * kCopyThreads;
    if (from != nullptr && index < end) held[i] = from[index];
  }
#pragma unroll
  for (int64_t i = 0; i < kCopyUnroll; ++i) {
    const int64_t index = first + i * kCopyThreads;
    if (index < end) to[index] = held[i];
  }
}

}  // namespace

cudaError_t CopyBlocks(std::span<const BlockCopy> copies, cudaStream_t stream) {
  while (!copies.empty()) {
    CopyBatch batch;
    const auto some = copies.first(std::min(copies.size(), std::size(batch.copies)));
    copies = copies.subspan(some.size());
    int64_t largest = 0;
    for (const BlockCopy& copy : some) largest = std::max(largest, copy.bytes);
    std::copy(some.begin(), some.end(), batch.copies);
    const dim3 blocks(DivideUp(largest, kPieceBytes), some.size());
    const cudaError_t result = Launch(CopyKernel, blocks, kCopyThreads, 0, stream, batch);
    if (result != cudaSuccess) return result;
  }
  return cudaSuccess;
}

}  // namespace kvkeep::cuda
