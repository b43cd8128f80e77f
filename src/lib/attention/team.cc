#include "lib/attention/team.h"

#include <hwy/cache_control.h>
#include <sched.h>

#include <thread>

namespace kvkeep::kernels {
namespace {

// Some tens of microseconds: longer than threads that all have a core wait for each other.
constexpr int32_t kSpinsBeforeYield = 1000;
constexpr int64_t kOneBarrier = int64_t{1} << 32;

}  // namespace

// The last to arrive resets the count of tasks before it lets the others go on to the next ForEach.
void Worker::Barrier() const {
  if (count_ == 1) return team_->tasks_taken_.store(0, std::memory_order_relaxed);
  NoteCpu();
  const int64_t before = team_->arrivals_.fetch_add(1, std::memory_order_acq_rel);
  const int64_t passed = before / kOneBarrier;
  if (before % kOneBarrier == count_ - 1) {
    std::atomic<int64_t>& taken = team_->tasks_taken_;
    if (taken.load(std::memory_order_relaxed) != 0) taken.store(0, std::memory_order_relaxed);
    team_->arrivals_.store((passed + 1) % 2 * kOneBarrier, std::memory_order_release);
    return;
  }
  // Yielding hands the CPU to any other thread for a whole time slice, however low its priority, so
  // it is kept for when one of the team may need it.
  int32_t spins = 0;
  while (team_->arrivals_.load(std::memory_order_acquire) / kOneBarrier == passed) {
    if (spins == kSpinsBeforeYield && SharesCpu()) {
      std::this_thread::yield();
    } else {
      spins = spins % kSpinsBeforeYield + 1;
      hwy::Pause();
    }
  }
}

// Writes only a change, so that the line stays in every core's cache.
int32_t Worker::NoteCpu() const {
  const int32_t cpu = sched_getcpu();
  std::atomic<int32_t>& noted = team_->cpus_[index_ % Team::kMaxShares];
  if (noted.load(std::memory_order_relaxed) != cpu) noted.store(cpu, std::memory_order_relaxed);
  return cpu;
}

bool Worker::SharesCpu() const {
  const int32_t cpu = NoteCpu();
  const auto is_here = [cpu](const auto& noted) {
    return noted.load(std::memory_order_relaxed) == cpu;
  };
  return count_ > Team::kMaxShares ||
         std::count_if(team_->cpus_.begin(), team_->cpus_.begin() + count_, is_here) > 1;
}

}  // namespace kvkeep::kernels
