// Where a PagedCache's pages lie, and the kernels that run on them: the CPU, or a GPU.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "kvkeep/paged_cache.h"
#include "lib/attention/kv_constants.h"
#include "lib/store/pages.h"

namespace kvkeep {

// The kernels for one step. Calls come one at a time, though other steps' calls and the pool's may
// run meanwhile. Layers, shapes and locations are checked already, and `options.scale` is set.
class DeviceStep {
 public:
  // Whatever it has started must be over, or ordered before any later use of its pages.
  virtual ~DeviceStep() = default;

  virtual Status Append(int32_t layer, const InputTensor& keys, const InputTensor& values) = 0;
  virtual Status Attend(int32_t layer, const InputTensor& queries, const OutputTensor& outputs,
                        const AttendOptions& options) = 0;

  // Before the caller's own kernels use the pages: puts them behind what the pool has done to
  // those.
  virtual Status Map() { return {}; }

  // Where one of the step's pages or states lay at the last Map. Null stays null.
  virtual std::byte* Follow(const std::byte* page) const { return const_cast<std::byte*>(page); }

  // Owns the pages' memory, together with the device.
  virtual std::shared_ptr<const void> memory() const = 0;

  // Before a commit. After it, the tiers and other steps may read what was appended.
  virtual Status Finish() { return {}; }

  // After Finish: [row] 1 if any of its keys or values overflowed, as for kernels::AppendKeys.
  virtual std::span<const uint8_t> overflowed() const = 0;
};

class PageDevice {
 public:
  virtual ~PageDevice() = default;

  virtual Pages& pages() = 0;

  // Covers the arithmetic. Its first 16 characters are stored with each block.
  virtual std::string numerics_id() const = 0;

  // `step` outlives the result. Its page tables hold the addresses that pages() gave.
  virtual Result<std::unique_ptr<DeviceStep>> Prepare(std::span<const StepSequence> step,
                                                      void* stream) = 0;
};

// `layout` and `transforms` outlive the device, unchanged. Positions are below `max_tokens`.
Result<std::unique_ptr<PageDevice>> OpenCpuDevice(const Layout& layout,
                                                  const PagedCacheOptions& options,
                                                  const kernels::KvTransforms& transforms,
                                                  int32_t max_tokens);
// The same, on the GPU that `options.location` names.
Result<std::unique_ptr<PageDevice>> OpenCudaDevice(const Layout& layout,
                                                   const PagedCacheOptions& options,
                                                   const kernels::KvTransforms& transforms,
                                                   int32_t max_tokens);

}  // namespace kvkeep
