// One step's kernels on a user's stream, with the tables and scratch memory that they need. Not
// thread-safe. Only ReadOverflowed waits for the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "lib/cuda/arena.h"
#include "lib/cuda/kernels.h"

namespace kvkeep::cuda {

class Step {
 public:
  // `groups` is [layer group][sequence], and groups differ only in their pages, which are the
  // arena's. The stream must outlive the step.
  Step(Arena& arena, cudaMemPool_t pool, cudaStream_t stream,
       std::span<const std::vector<kernels::PagedSequence>> groups);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step();

  cudaError_t Append(int32_t group, const kernels::PagedLayer& layer, const InputTensor& keys,
                     const InputTensor& values);
  // `sinks` are in the host's memory, and may be empty.
  cudaError_t Attend(int32_t group, const Attention& attention, std::span<const float> sinks);

  // After this, the arena's swaps and other steps come behind all that this one has started.
  cudaError_t Finish() { return loan_.Settle(); }

  // Waits for the stream, and gives the rows that overflowed so far, as kernels::AppendKeys does.
  // Call it after an Append.
  cudaError_t ReadOverflowed(std::vector<uint8_t>& rows);

 private:
  // Memory from the pool, whose use and release are in the stream's order.
  struct Buffer {
    std::byte* data = nullptr;
    size_t bytes = 0;

    template <typename T>
    T* As() const {
      return reinterpret_cast<T*>(data);
    }
  };

  struct UploadedPlan {
    Buffer decode;
    Buffer prefill;
    Buffer rows;
    AttentionTables tables;  // Has no rows until all three are there.
  };

  std::vector<std::byte*> GatherPages(std::span<const std::vector<kernels::PagedSequence>> groups);
  std::byte* const* PagesOf(int32_t group) const;
  // Calls `launch` once the GPU's copy of the pages is up to date.
  cudaError_t Run(const std::function<cudaError_t()>& launch);
  cudaError_t UploadPlan(const Attention& attention, int32_t group_heads, UploadedPlan& uploaded);

  cudaError_t Reserve(Buffer& buffer, size_t bytes);
  cudaError_t Upload(Buffer& buffer, std::span<const std::byte> bytes);
  void Free(Buffer& buffer);

  Gpu& gpu_;
  cudaMemPool_t pool_;
  cudaStream_t stream_;
  std::vector<SequencePlace> sequences_;
  int32_t group_pages_ = 0;
  Arena::Loan loan_;
  Buffer pages_;  // [layer group][group_pages_]
  Buffer rows_;
  Buffer overflowed_;  // [row]
  bool has_rows_ = false;
  Buffer sinks_;
  Buffer scratch_;
  // By layer group, and the number of heads that share a KV head.
  std::map<std::pair<int32_t, int32_t>, UploadedPlan> plans_;
};

}  // namespace kvkeep::cuda
