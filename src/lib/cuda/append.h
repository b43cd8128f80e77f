// Stores a step's keys and values in pages on the GPU: the very bytes that the CPU would store.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "kvkeep/tensor.h"
#include "lib/attention/paged_kv.h"

namespace kvkeep::cuda {

struct RowPlace {
  int32_t page = 0;  // An index into the step's pages.
  int32_t position = 0;
};

// Every pointer in it is to the GPU's memory.
struct AppendArguments {
  kernels::PagedLayer layer;
  InputTensor keys;
  InputTensor values;  // Unused if `layer.value_in_key`.
  std::byte* const* pages = nullptr;
  const RowPlace* rows = nullptr;
  uint8_t* overflowed = nullptr;  // [row] As for kernels::AppendKeys.
};

cudaError_t LaunchAppend(const AppendArguments& arguments, cudaStream_t stream);

}  // namespace kvkeep::cuda
