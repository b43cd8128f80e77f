#include "kernels/team.h"

#include <hwy/cache_control.h>

#include <thread>

namespace kvkeep::kernels {
namespace {

// Some tens of microseconds: longer than threads that all have a core wait for each other.
constexpr int32_t kSpinsBeforeYield = 1000;
constexpr int64_t kOneBarrier = int64_t{1} << 32;

}  // namespace

void Worker::Barrier() const {
  if (count_ == 1) return team_->tasks_taken_.store(0, std::memory_order_relaxed);
  const int64_t before = team_->arrivals_.fetch_add(1, std::memory_order_acq_rel);
  const int64_t passed = before / kOneBarrier;
  if (before % kOneBarrier == count_ - 1) {
    std::atomic<int64_t>& taken = team_->tasks_taken_;
    if (taken.load(std::memory_order_relaxed) != 0) taken.store(0, std::memory_order_relaxed);
    team_->arrivals_.store((passed + 1) % 2 * kOneBarrier, std::memory_order_release);
    return;
  }
  int32_t spins = 0;
  while (team_->arrivals_.load(std::memory_order_acquire) / kOneBarrier == passed) {
    if (spins < kSpinsBeforeYield) {
      ++spins;
      hwy::Pause();
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace kvkeep::kernels
