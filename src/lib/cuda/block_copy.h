// Copies and clears many blocks of device memory with few launches.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace kvkeep::cuda {

// Addresses and sizes are multiples of 16.
struct BlockCopy {
  const std::byte* from = nullptr;  // Null is zeros.
  std::byte* to = nullptr;
  int64_t bytes = 0;
};

// They run in no order, so none may write what another reads or writes.
cudaError_t CopyBlocks(std::span<const BlockCopy> copies, cudaStream_t stream);

}  // namespace kvkeep::cuda
