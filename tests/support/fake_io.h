// A clock, and I/O queues whose tasks run on the test's thread when it says so.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "lib/base/instant.h"
#include "lib/store/task_queue.h"

namespace kvkeep {

class FakeIo {
 public:
  // The queue must not outlive this.
  std::unique_ptr<TaskQueue> MakeQueue(Lane lane);

  // Runs the tasks that are due.
  void Run();

  Instant now = Instant() + std::chrono::hours(1);
  // How long each task waits before it runs. A change affects waiting tasks too.
  Instant::duration lookup_delay{0};
  Instant::duration read_delay{0};
  Instant::duration write_delay{0};

 private:
  class Queue;

  std::vector<Queue*> queues_;
};

}  // namespace kvkeep
