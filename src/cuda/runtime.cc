#include "cuda/runtime.h"

namespace kvkeep::cuda {
namespace {

std::byte* AllocateWith(cudaError_t (*allocate)(void**, size_t), int64_t bytes) {
  void* data = nullptr;
  return Handled(allocate(&data, bytes)) == cudaSuccess ? static_cast<std::byte*>(data) : nullptr;
}

}  // namespace

Gpu::Scope::Scope(Gpu& gpu) : device_(gpu.device()) {
  gpu.Check(cudaGetDevice(&previous_));
  if (previous_ != device_) gpu.Check(cudaSetDevice(device_));
}

Gpu::Scope::~Scope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

bool Gpu::Check(cudaError_t result) {
  cudaError_t none = cudaSuccess;
  return fault_.compare_exchange_strong(none, result) && result == cudaSuccess;
}

DeviceBytes Gpu::Allocate(int64_t bytes) { return DeviceBytes(AllocateWith(cudaMalloc, bytes)); }

PinnedBytes Gpu::AllocatePinned(int64_t bytes) {
  return PinnedBytes(AllocateWith(cudaMallocHost, bytes));
}

OwnedStream Gpu::MakeStream() {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return OwnedStream(stream);
}

MemoryPool Gpu::MakePool() {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device_;
  cudaMemPool_t pool = nullptr;
  uint64_t kept_bytes = UINT64_MAX;
  if (Check(cudaMemPoolCreate(&pool, &properties))) {
    Check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes));
  }
  return MemoryPool(pool);
}

Event Gpu::MakeEvent() {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return Event(event);
}

}  // namespace kvkeep::cuda
