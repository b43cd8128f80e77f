#include "lib/cuda/device.h"

#include <utility>

#include "lib/attention/kv_transform.h"

namespace kvkeep::cuda {

cudaError_t DescribeGpu(int index, GpuInfo& info) {
  int major = 0;
  int minor = 0;
  for (const auto& [value, attribute] :
       {std::pair{&major, cudaDevAttrComputeCapabilityMajor},
        {&minor, cudaDevAttrComputeCapabilityMinor},
        {&info.max_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin}}) {
    const cudaError_t result = Handled(cudaDeviceGetAttribute(value, attribute, index));
    if (result != cudaSuccess) return result;
  }
  info.index = index;
  info.compute_capability = 10 * major + minor;
  return cudaSuccess;
}

Device::~Device() {
  const Gpu::Scope scope(gpu_);
  arena_.reset();  // The first to go, since it waits for the steps' kernels.
  pool_.reset();
  constants_.clear();
}

template <typename T>
void Device::MoveToGpu(const T*& array, int64_t length, cudaStream_t stream) {
  if (array == nullptr) return;
  DeviceBytes& copy = constants_[array];
  if (!copy) {
    const size_t bytes = length * sizeof(T);
    copy = Gpu::Allocate(bytes);
    gpu_.Check(copy ? cudaMemcpyAsync(copy.get(), array, bytes, cudaMemcpyHostToDevice, stream)
                    : cudaErrorMemoryAllocation);
  }
  array = reinterpret_cast<const T*>(copy.get());
}

cudaError_t Device::Open(const std::vector<int64_t>& slot_bytes, int64_t budget_bytes,
                         std::span<const kernels::PagedLayer> layers, int32_t max_tokens) {
  if (gpu_.fault() != cudaSuccess) return gpu_.fault();  // It has no context.
  const Gpu::Scope scope(gpu_);
  gpu_.Check(AllowAttentionSharedBytes(info_.max_shared_bytes));
  pool_ = gpu_.MakePool();
  const OwnedStream stream = gpu_.MakeStream();
  layers_.assign(layers.begin(), layers.end());
  for (kernels::PagedLayer& layer : layers_) {
    kernels::KvTransform& transform = layer.transform;
    // A value that is part of a key has no constants of its own.
    if (layer.value_in_key) transform.values = {};
    for (const auto& [side, dim] :
         {std::pair{&transform.keys, layer.key_dim}, {&transform.values, layer.value_dim}}) {
      MoveToGpu(side->means, int64_t{layer.kv_heads} * dim, stream.get());
      MoveToGpu(side->scales, int64_t{layer.kv_heads} * dim, stream.get());
    }
    MoveToGpu(transform.pairs, layer.key_dim, stream.get());
    const int64_t last_entry =
        kernels::CosSinIndex(layer.key_dim, max_tokens - 1, layer.key_dim - 1);
    MoveToGpu(transform.cos_sin, last_entry + 1, stream.get());
  }
  if (gpu_.Check(cudaStreamSynchronize(stream.get()))) {
    arena_ = Arena::Create(gpu_, slot_bytes, budget_bytes);
  }
  if (!arena_) gpu_.Check(cudaErrorMemoryAllocation);
  return Handled(gpu_.fault());
}

}  // namespace kvkeep::cuda
