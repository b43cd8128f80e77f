#include "lib/cuda/pinned_buffers.h"

#include <algorithm>
#include <utility>

namespace kvkeep::cuda {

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
