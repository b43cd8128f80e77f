// Lets only some of the reading threads wait for a tier at once. A disk may finish all that it has
// been given together, and would idle while every reader decrypts. This way others stand ready to
// give it more. Thread-safe.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "lib/store/block_store.h"

namespace kvkeep {

class FetchSlots {
 public:
  struct Releaser {
    void operator()(FetchSlots* slots) const { slots->Release(); }
  };
  // To be reset as soon as the bytes have come.
  using Slot = std::unique_ptr<FetchSlots, Releaser>;

  explicit FetchSlots(int count) : free_(count) {}

  // Null at the deadline.
  Slot Acquire(Deadline deadline) {
    std::unique_lock lock(mutex_);
    ++waiting_;
    const bool acquired = released_.wait_until(lock, deadline, [&] { return free_ > 0; });
    --waiting_;
    if (acquired) --free_;
    return Slot(acquired ? this : nullptr);
  }

 private:
  void Release() {
    std::unique_lock lock(mutex_);
    ++free_;
    if (waiting_ == 0) return;
    lock.unlock();
    released_.notify_one();
    // Where cores are few, the next reader asks before this one decrypts: a tenth more throughput.
    std::this_thread::yield();
  }

  std::mutex mutex_;
  std::condition_variable released_;
  int free_;
  int waiting_ = 0;
};

}  // namespace kvkeep
