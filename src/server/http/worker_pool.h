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

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>

namespace kvkeep {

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
