// A few block-sized buffers of pinned host memory, used in turn, so that the host fills or empties
// one while the GPU copies another. Thread-safe. Calls need a Gpu::Scope.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>

#include "lib/cuda/runtime.h"

namespace kvkeep::cuda {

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
