#include "lib/cuda/runtime.h"

#include <algorithm>
#include <utility>

namespace kvkeep::cuda {
namespace {

std::byte* AllocateWith(cudaError_t (*allocate)(void**, size_t), int64_t bytes) {
  void* data = nullptr;
  return Handled(allocate(&data, bytes)) == cudaSuccess ? static_cast<std::byte*>(data) : nullptr;
}

// The driver is not linked, so that the library loads where there is none.
template <typename Function>
Function* DriverFunction(const char* name) {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  Handled(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, nullptr));
#else
  Handled(cudaGetDriverEntryPoint(name, &found, cudaEnableDefault, nullptr));
#endif
  return reinterpret_cast<Function*>(found);
}

// cudaSetDevice cannot put back a thread's lack of a context: it would make one on GPU 0, which
// costs hundreds of megabytes of a GPU that may be somebody else's.
struct Driver {
  decltype(cuDeviceGet)* get_device = DriverFunction<decltype(cuDeviceGet)>("cuDeviceGet");
  decltype(cuDevicePrimaryCtxRetain)* retain_context =
      DriverFunction<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(cuCtxGetCurrent)* get_context =
      DriverFunction<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set_context =
      DriverFunction<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");

  bool found() const { return get_device && retain_context && get_context && set_context; }
};

const Driver& TheDriver() {
  static const Driver kDriver;
  return kDriver;
}

// The driver and the runtime number their errors alike.
cudaError_t AsRuntimeError(CUresult result) { return static_cast<cudaError_t>(result); }

}  // namespace

// Like the runtime, it keeps the context until the process ends.
Gpu::Gpu(int device) : device_(device) {
  const Driver& driver = TheDriver();
  CUdevice handle = 0;
  if (Check(driver.found() ? AsRuntimeError(driver.get_device(&handle, device))
                           : cudaErrorInsufficientDriver)) {
    Check(AsRuntimeError(driver.retain_context(&context_, handle)));
  }
}

Gpu::Scope::Scope(Gpu& gpu) {
  if (gpu.context_ == nullptr) return;
  gpu.Check(AsRuntimeError(TheDriver().get_context(&previous_)));
  switched_ = previous_ != gpu.context_;
  if (switched_) gpu.Check(AsRuntimeError(TheDriver().set_context(gpu.context_)));
}

Gpu::Scope::~Scope() {
  if (switched_) TheDriver().set_context(previous_);
}

// Only the first fault is kept, since later ones mostly follow from it.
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

PinnedBuffers::PinnedBuffers(Gpu& gpu, int64_t buffer_bytes)
    : gpu_(gpu), buffer_bytes_(buffer_bytes) {
  while (allocated_ && idle_.size() < kCount) {
    idle_.push_back({Gpu::AllocatePinned(buffer_bytes), gpu.MakeEvent()});
    allocated_ = idle_.back().bytes != nullptr;
  }
}

PinnedBuffers::Buffer PinnedBuffers::Take() {
  std::unique_lock lock(mutex_);
  returned_.wait(lock, [this] { return !idle_.empty() && !wiping_; });
  Buffer buffer = std::move(idle_.front());
  idle_.pop_front();
  lock.unlock();
  gpu_.Check(cudaEventSynchronize(buffer.copied.get()));
  return buffer;
}

void PinnedBuffers::Return(Buffer buffer) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(buffer));
  returned_.notify_all();
}

void PinnedBuffers::Wipe() {
  std::unique_lock lock(mutex_);
  wiping_ = true;
  returned_.wait(lock, [this] { return idle_.size() == kCount; });
  for (const Buffer& buffer : idle_) {
    gpu_.Check(cudaEventSynchronize(buffer.copied.get()));
    std::fill_n(buffer.bytes.get(), buffer_bytes_, std::byte{0});
  }
  wiping_ = false;
  returned_.notify_all();
}

}  // namespace kvkeep::cuda
