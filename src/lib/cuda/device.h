// All that one cache keeps on a GPU: its arena, its layers' constants and its steps' scratch
// memory. Thread-safe once it is open.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "lib/cuda/arena.h"
#include "lib/cuda/step.h"

namespace kvkeep::cuda {

// The first with asynchronous copies to shared memory: Ampere.
inline constexpr int kMinComputeCapability = 80;

struct GpuInfo {
  int index = 0;
  int compute_capability = 0;  // 90 is 9.0.
  int max_shared_bytes = 0;    // For one thread block.
};

// Fails if there is no such GPU, or no driver.
cudaError_t DescribeGpu(int index, GpuInfo& info);

class Device {
 public:
  explicit Device(const GpuInfo& info) : info_(info), gpu_(info.index) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  // The layers' constants are in the host's memory, and serve positions below `max_tokens`.
  cudaError_t Open(const std::vector<int64_t>& slot_bytes, int64_t budget_bytes,
                   std::span<const kernels::PagedLayer> layers, int32_t max_tokens);

  Arena& arena() const { return *arena_; }

  // With its constants in the GPU's memory.
  const kernels::PagedLayer& layer(int32_t index) const { return layers_[index]; }

  // The step must not outlive this.
  std::unique_ptr<Step> BeginStep(std::span<const std::vector<kernels::PagedSequence>> groups,
                                  cudaStream_t stream) const {
    return std::make_unique<Step>(*arena_, pool_.get(), stream, groups);
  }

 private:
  // Makes `array` point to a copy on the GPU, which layers that share the original share too.
  template <typename T>
  void MoveToGpu(const T*& array, int64_t length, cudaStream_t stream);

  const GpuInfo info_;
  Gpu gpu_;
  std::map<const void*, DeviceBytes> constants_;
  std::vector<kernels::PagedLayer> layers_;
  MemoryPool pool_;
  std::unique_ptr<Arena> arena_;
};

}  // namespace kvkeep::cuda
