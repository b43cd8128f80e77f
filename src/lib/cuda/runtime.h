// Owners of the CUDA runtime's resources, and the GPU that they belong to.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <type_traits>

namespace kvkeep::cuda {

template <auto kRelease>
struct Release {
  void operator()(auto* resource) const { kRelease(resource); }
};

using DeviceBytes = std::unique_ptr<std::byte, Release<cudaFree>>;
using PinnedBytes = std::unique_ptr<std::byte, Release<cudaFreeHost>>;
using OwnedStream =
    std::unique_ptr<std::remove_pointer_t<cudaStream_t>, Release<cudaStreamDestroy>>;
using Event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Release<cudaEventDestroy>>;
using MemoryPool =
    std::unique_ptr<std::remove_pointer_t<cudaMemPool_t>, Release<cudaMemPoolDestroy>>;

// A failure that is handled here must not be reported again, to whoever next asks for the last one.
inline cudaError_t Handled(cudaError_t result) {
  if (result != cudaSuccess) cudaGetLastError();
  return result;
}

// One GPU, and the first fault of the work on a pool's pages there. Most of that is started by
// calls that cannot fail, so its faults are kept here for the next call that can. Thread-safe.
class Gpu {
 public:
  // Makes the GPU the thread's current one, while it lives. Every call of the runtime needs one,
  // even to free something: on a thread with no context, it would make one on GPU 0.
  class Scope {
   public:
    explicit Scope(Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool switched_ = false;
    CUcontext previous_ = nullptr;  // Null where the thread had none.
  };

  explicit Gpu(int device);

  int device() const { return device_; }
  cudaError_t fault() const { return fault_; }

  // Notes a call's result. Returns whether all has gone well so far.
  bool Check(cudaError_t result);

  // These are null for lack of memory, which is no fault. They need a Scope.
  static DeviceBytes Allocate(int64_t bytes);
  static PinnedBytes AllocatePinned(int64_t bytes);

  // So do these. The stream runs beside every other, the default stream too.
  OwnedStream MakeStream();
  Event MakeEvent();
  // It keeps what is freed, for the next step.
  MemoryPool MakePool();

 private:
  const int device_;
  CUcontext context_ = nullptr;  // The primary one, which the runtime and PyTorch use too.
  std::atomic<cudaError_t> fault_ = cudaSuccess;
};

// A few block-sized buffers of pinned host memory, used in turn, so that the host fills or empties
// one while the GPU copies another. Thread-safe. Calls need a Gpu::Scope.
class PinnedBuffers {
 public:
  static constexpr size_t kCount = 4;

  struct Buffer {
    PinnedBytes bytes;
    Event copied;  // Whoever starts a copy records this after it.
  };

  PinnedBuffers(Gpu& gpu, int64_t buffer_bytes);

  // False if the host had too little memory.
  bool allocated() const { return allocated_; }

  // Waits until the buffer that has been idle longest is done with its copy.
  Buffer Take();
  void Return(Buffer buffer);

  // Waits for every copy, and zeroes every buffer.
  void Wipe();

 private:
  Gpu& gpu_;
  const int64_t buffer_bytes_;
  bool allocated_ = true;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::deque<Buffer> idle_;
  bool wiping_ = false;
};

}  // namespace kvkeep::cuda
