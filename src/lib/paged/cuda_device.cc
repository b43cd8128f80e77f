#include <fmt/format.h>

#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lib/attention/kv_constants.h"
#include "lib/attention/numerics.h"
#include "lib/attention/paged_sequences.h"
#include "lib/base/digest.h"
#include "lib/cache/kv_cache.h"
#include "lib/cuda/device.h"
#include "lib/paged/page_device.h"

namespace kvkeep {
namespace {

Status StatusOf(cudaError_t result) {
  if (result == cudaSuccess) return {};
  if (result == cudaErrorMemoryAllocation) {
    return Fail(ErrorCode::kOverloaded,
                "the GPU has no room for the step's scratch memory: take fewer tokens, or lower "
                "kv_cache_bytes");
  }
  return Fail(ErrorCode::kUnavailable, fmt::format("CUDA: {}", cudaGetErrorString(result)));
}

// A kernel that reads the host's memory would end all use of the GPU by this process.
Status CheckOnGpu(const char* name, const void* data, cuda::Gpu& gpu) {
  if (data == nullptr) return {};
  const cuda::Gpu::Scope scope(gpu);
  const int index = gpu.device();
  cudaPointerAttributes attributes{};
  if (Status known = StatusOf(cuda::Handled(cudaPointerGetAttributes(&attributes, data))); !known) {
    return known;
  }
  if (attributes.type != cudaMemoryTypeUnregistered && attributes.device == index) return {};
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("{} are said to be on cuda:{}, but their data is not", name, index),
              name);
}

std::vector<std::byte*> AllPagesOf(std::span<const StepSequence> step) {
  std::vector<std::byte*> pages;
  for (const StepSequence& sequence : step) {
    for (const PageTable table : sequence.page_tables) {
      pages.insert(pages.end(), table.begin(), table.end());
    }
    for (const StatePages& state : sequence.states) {
      pages.insert(pages.end(), {const_cast<std::byte*>(state.before), state.after});
    }
  }
  return pages;
}

class CudaStep final : public DeviceStep {
 public:
  CudaStep(const Layout& layout, std::shared_ptr<const cuda::Device> device,
           std::span<const StepSequence> step, cudaStream_t stream)
      : layout_(layout),
        device_(std::move(device)),
        step_(device_->BeginStep(SequencesByGroup(step), stream)),
        first_places_(AllPagesOf(step)),
        mapped_(device_->arena(), stream, first_places_) {
    for (const StepSequence& each : step)
      overflowed_.resize(overflowed_.size() + each.tokens.size());
  }

  Status Append(int32_t layer, const InputTensor& keys, const InputTensor& values) override {
    return CheckOnGpu("keys", keys.data, device_->arena().gpu())
        .and_then([&] { return CheckOnGpu("values", values.data, device_->arena().gpu()); })
        .and_then([&] {
          return StatusOf(
              step_->Append(layout_.layers()[layer].group, device_->layer(layer), keys, values));
        })
        .map([&] { appended_ = true; });
  }

  Status Attend(int32_t layer, const InputTensor& queries, const OutputTensor& outputs,
                const AttendOptions& options) override {
    const LayerPlacement& placement = layout_.layers()[layer];
    const cuda::Attention attention{.layer = device_->layer(layer),
                                    .span = placement.shape.span,
                                    .scale = *options.scale,
                                    .soft_cap = options.soft_cap,
                                    .max_alibi_bias = options.max_alibi_bias,
                                    .queries = queries,
                                    .outputs = outputs};
    return CheckOnGpu("queries", queries.data, device_->arena().gpu())
        .and_then([&] { return CheckOnGpu("outputs", outputs.data, device_->arena().gpu()); })
        .and_then(
            [&] { return StatusOf(step_->Attend(placement.group, attention, options.sinks)); });
  }

  // An empty launch, which puts the stream behind the copies that the pool has under way.
  Status Map() override {
    return StatusOf(mapped_.Use([&](std::span<std::byte* const> places) {
      if (!places.empty()) moved_.clear();
      for (size_t i = 0; i < places.size(); ++i) {
        if (places[i] != first_places_[i]) moved_[first_places_[i]] = places[i];
      }
      return cudaSuccess;
    }));
  }

  std::byte* Follow(const std::byte* page) const override {
    const auto moved = moved_.find(page);
    return moved == moved_.end() ? DeviceStep::Follow(page) : moved->second;
  }

  std::shared_ptr<const void> memory() const override { return device_; }

  Status Finish() override {
    return StatusOf(mapped_.Settle())
        .and_then([&] { return StatusOf(step_->Finish()); })
        .and_then(
            [&] { return appended_ ? StatusOf(step_->ReadOverflowed(overflowed_)) : Status(); });
  }

  std::span<const uint8_t> overflowed() const override { return overflowed_; }

 private:
  const Layout& layout_;
  const std::shared_ptr<const cuda::Device> device_;
  const std::unique_ptr<cuda::Step> step_;
  const std::vector<std::byte*> first_places_;  // Of its pages and states, when it began.
  cuda::Arena::Loan mapped_;  // Orders the caller's own kernels with the moves of those.
  std::unordered_map<const std::byte*, std::byte*> moved_;  // By first place.
  bool appended_ = false;            // Only then has the GPU any overflows to report.
  std::vector<uint8_t> overflowed_;  // [row]
};

class CudaDevice final : public PageDevice {
 public:
  CudaDevice(const Layout& layout, std::unique_ptr<cuda::Device> device, int compute_capability)
      : layout_(layout),
        device_(std::move(device)),
        pages_(device_->arena()),
        compute_capability_(compute_capability) {}

  Pages& pages() override { return pages_; }

  // Tensor cores round differently from one generation to the next.
  std::string numerics_id() const override {
    const Digest digest = Hasher()
                              .Add("kernel version", kernels::kKernelVersion)
                              .Add("CUDA kernel version", cuda::kKernelVersion)
                              .Add("CUDA version", CUDART_VERSION)
                              .Add("compute capability", compute_capability_)
                              .Finish();
    return ToHex(std::span(digest).first(8));
  }

  Result<std::unique_ptr<DeviceStep>> Prepare(std::span<const StepSequence> step,
                                              void* stream) override {
    return std::make_unique<CudaStep>(layout_, device_, step, static_cast<cudaStream_t>(stream));
  }

 private:
  const Layout& layout_;
  const std::shared_ptr<const cuda::Device> device_;
  Pages pages_;
  const int compute_capability_;
};

Result<cuda::GpuInfo> FindGpu(int32_t index) {
  cuda::GpuInfo gpu;
  if (const cudaError_t result = cuda::DescribeGpu(index, gpu); result != cudaSuccess) {
    return Fail(ErrorCode::kUnavailable,
                fmt::format("cannot use cuda:{}: {}", index, cudaGetErrorString(result)),
                "location");
  }
  if (gpu.compute_capability >= cuda::kMinComputeCapability) return gpu;
  return Fail(ErrorCode::kUnsupported,
              fmt::format("cuda:{} has compute capability {:.1f}, and kvkeep needs {:.1f}", index,
                          gpu.compute_capability / 10.0, cuda::kMinComputeCapability / 10.0),
              "location");
}

Status CheckRunsOn(const cuda::GpuInfo& gpu, const kernels::PagedLayer& layer, size_t index) {
  for (const int32_t dim : {layer.key_dim, layer.value_dim}) {
    if (dim % cuda::kDimMultiple == 0 && dim <= cuda::kMaxDim) continue;
    return Fail(ErrorCode::kUnsupported,
                fmt::format("on a GPU a head's size must be a multiple of {}, up to {}, but layer "
                            "{} has one of {}",
                            cuda::kDimMultiple, cuda::kMaxDim, index, dim));
  }
  const int32_t shared_bytes = cuda::AttentionSharedBytes(layer);
  if (shared_bytes <= gpu.max_shared_bytes) return {};
  return Fail(ErrorCode::kUnsupported,
              fmt::format("layer {} needs {} bytes of shared memory, but cuda:{} has {}", index,
                          shared_bytes, gpu.index, gpu.max_shared_bytes));
}

}  // namespace

Result<std::unique_ptr<PageDevice>> OpenCudaDevice(const Layout& layout,
                                                   const PagedCacheOptions& options,
                                                   const kernels::KvTransforms& transforms,
                                                   int32_t max_tokens) {
  const Result<cuda::GpuInfo> gpu = FindGpu(options.location.index);
  if (!gpu) return Fail(gpu.error());
  std::vector<kernels::PagedLayer> layers;
  for (size_t i = 0; i < layout.layers().size(); ++i) {
    layers.push_back(transforms.View(layout, i));
    if (Status runs = CheckRunsOn(*gpu, layers.back(), i); !runs) return Fail(runs.error());
  }
  auto device = std::make_unique<cuda::Device>(*gpu);
  const cudaError_t result =
      device->Open(SizeClassBytes(layout), options.kv_cache_bytes, layers, max_tokens);
  if (result != cudaSuccess) {
    return Fail(ErrorCode::kUnavailable,
                fmt::format("cannot make a KV cache of {} bytes on cuda:{}: {}",
                            options.kv_cache_bytes, gpu->index, cudaGetErrorString(result)));
  }
  return std::make_unique<CudaDevice>(layout, std::move(device), gpu->compute_capability);
}

}  // namespace kvkeep
