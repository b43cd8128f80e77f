// The kernels, as the host launches them: appending, attention, and copies of blocks.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "kvkeep/attention_span.h"
#include "kvkeep/tensor.h"
#include "lib/attention/paged_kv.h"
#include "lib/cuda/attention_plan.h"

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

// Stores a step's keys and values in pages: the very bytes that the CPU would store.
cudaError_t LaunchAppend(const AppendArguments& arguments, cudaStream_t stream);

// Rises whenever the arithmetic changes.
inline constexpr int32_t kKernelVersion = 1;

// The sizes of keys and values that the kernels take.
inline constexpr int32_t kDimMultiple = 16;
inline constexpr int32_t kMaxDim = 576;

// The fields mean what they do in attention/attention.h. Pointers are to the GPU's memory.
struct Attention {
  kernels::PagedLayer layer;
  AttentionSpan span;
  float scale = 1;
  float soft_cap = 0;
  float max_alibi_bias = 0;
  InputTensor queries;
  OutputTensor outputs;
};

// An AttentionPlan and what it refers to, in the GPU's memory.
struct AttentionTables {
  std::byte* const* pages = nullptr;
  const float* sinks = nullptr;  // [head], or null.
  std::span<const AttentionTask> decode;
  std::span<const AttentionTask> prefill;
  const RowPartials* rows = nullptr;
  int32_t partials = 0;
};

// What a thread block needs. The current GPU must be told, once, how much it can give.
int32_t AttentionSharedBytes(const kernels::PagedLayer& layer);
cudaError_t AllowAttentionSharedBytes(int32_t bytes);

int64_t AttentionScratchBytes(const Attention& attention, int32_t partials);

// Causal attention, for any mix of prefilling and decoding sequences. An output's bits are meant to
// depend on its query, its position and what it sees; never on the batch or the chunking. Whatever
// a page holds at positions not yet written must be finite.
cudaError_t LaunchAttention(const Attention& attention, const AttentionTables& tables,
                            std::byte* scratch, cudaStream_t stream);

// Addresses and sizes are multiples of 16.
struct BlockCopy {
  const std::byte* from = nullptr;  // Null is zeros.
  std::byte* to = nullptr;
  int64_t bytes = 0;
};

// Copies and clears many blocks with few launches. They run in no order, so none may write what
// another reads or writes.
cudaError_t CopyBlocks(std::span<const BlockCopy> copies, cudaStream_t stream);

}  // namespace kvkeep::cuda
