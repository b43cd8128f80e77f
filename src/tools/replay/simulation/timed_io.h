// One replica's clock, and I/O queues on it. A task takes the time that it spends on the clock, and
// its queue starts no other meanwhile. Not thread-safe.
#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "lib/base/instant.h"
#include "lib/store/task_queue.h"

namespace kvkeep::sim {

inline constexpr Instant kTraceStart = Instant() + std::chrono::hours(1);

class TimedIo {
 public:
  Instant now() const { return now_; }
  void set_now(Instant now) { now_ = now; }
  void Spend(Seconds time) { now_ += std::chrono::ceil<Instant::duration>(time); }

  // The queue must not outlive this.
  std::unique_ptr<TaskQueue> MakeQueue();

  // When the next task starts. Instant::max() if there is none.
  Instant NextStart() const;

  // Runs that task, and leaves the clock at its end.
  void RunNext();

 private:
  class Queue;

  Queue* Next() const;

  Instant now_ = kTraceStart;
  std::vector<Queue*> queues_;
};

}  // namespace kvkeep::sim
