// Threads for handlers, on which nobody's slow jobs hold up anybody else's. Thread-safe.
//
// A job waits only for those of its own tenant and lane. Each lane runs two at a time, and threads
// are started as they are needed.
//
// A step of the model waits for its slowest thread, so a job that shares a core with one delays
// every stream. But at a low priority each request would start late. So a job begins at the usual
// priority, and is lowered once its tenant has spent its CpuBudget. A thread
// cannot raise its priority again without privileges, so it then ends with its job. Threads and
// processes that a job starts inherit its priority.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "lib/base/instant.h"

namespace kvkeep {

// What a thread has used. Unlike the time that has passed, it does not grow with the machine's
// load.
inline std::chrono::nanoseconds CpuTime(clockid_t thread = CLOCK_THREAD_CPUTIME_ID) {
  timespec time{};
  clock_gettime(thread, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// An allowance of an eighth of one core, of which up to 100 ms can be saved. Not thread-safe.
class CpuBudget {
 public:
  void Charge(std::chrono::nanoseconds used, Instant now) {
    ready_at_ = std::max(ready_at_, now - kShares * kMaxSaved) + kShares * used;
  }

  // From when some of the allowance is left.
  Instant ready_at() const { return ready_at_; }

 private:
  static constexpr int kShares = 8;
  static constexpr std::chrono::milliseconds kMaxSaved{100};

  Instant ready_at_;
};

class WorkerPool {
 public:
  struct Lane {
    // By size, so that a small request does not wait for its own tenant's large ones either.
    static Lane ForRequest(std::string tenant, size_t body_bytes);
    static Lane ForReply(std::string tenant);

    std::string tenant;
    size_t index = 0;
  };

  explicit WorkerPool(bool lowers_slow_jobs);
  ~WorkerPool();

  // The job must not throw. Returns a number for Cancel.
  uint64_t Post(const Lane& lane, std::function<void()> job);

  // Frees the job at once, if it has not begun.
  void Cancel(const Lane& lane, uint64_t id);

  // Waits for the jobs that have begun. No others ever run.
  void Stop();

 private:
  class State;

  std::shared_ptr<State> state_;  // Shared with the workers, which nobody joins.
  std::thread supervisor_;
};

}  // namespace kvkeep
