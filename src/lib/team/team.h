// The threads that run kernels. One thread, the leader, calls a kernel, which hands its tasks to a
// team. The leader works on them too, and goes on once all tasks are done: it never waits for a
// thread that holds none. So any helper may be absent, and no result may depend on who runs a task.
// docs/internals/threads.md says what helpers do on a busy machine.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

namespace kvkeep::kernels {

// Each thread starts on its own share of the tasks, in rising order, and then helps with others'.
enum class Sharing : uint8_t {
  kInTurn,  // Tasks are dealt out one by one. For unequal tasks, the longest first.
  kNear,    // A share is a run of neighbours, whose data its thread is likely to have in its cache.
};

class Worker;

// Use it from one thread at a time. Tasks must not throw, wait for each other or use the team.
class Team {
 public:
  // `threads` counts the leader. The helpers sleep while there is no work.
  explicit Team(int32_t threads);
  ~Team();

  int32_t threads() const { return threads_; }

  // Runs tasks [0, tasks), each once. Calls `body(worker)` on threads that hold a task, perhaps
  // several times on one, and it must take tasks from the worker until there is none.
  template <typename Body>
  void Run(int64_t tasks, Sharing sharing, const Body& body) {
    Run(tasks, sharing, &body,
        [](const void* erased, Worker& worker) { (*static_cast<const Body*>(erased))(worker); });
  }

  // These call `body(task)`.
  template <typename Body>
  void ForEach(int64_t tasks, const Body& body, Sharing sharing = Sharing::kInTurn);
  template <typename Body>
  void ForEachNear(int64_t tasks, const Body& body) {
    ForEach(tasks, body, Sharing::kNear);
  }

  // Calls `body(first, end)` for runs that cover [0, items), which are short and alike. Fewer than
  // `grain` items are not worth a task of their own.
  template <typename Body>
  void ForEachRange(int64_t items, int64_t grain, const Body& body) {
    const int64_t most = std::min(items / std::max<int64_t>(grain, 1), kRanges * threads_);
    const int64_t tasks = most > threads_ ? most - most % threads_ : most;
    if (tasks > 1 && threads_ > 1) {
      ForEachNear(tasks,
                  [&](int64_t task) { body(items * task / tasks, items * (task + 1) / tasks); });
    } else if (items > 0) {
      body(int64_t{0}, items);
    }
  }

  // A hint: soon each thread will read its even share of `bytes`. Threads that have run out of
  // tasks prefetch the start of theirs. The bytes need not stay valid.
  void ReadAhead(std::span<const std::byte> bytes);

 private:
  friend class Worker;
  class Pool;

  static constexpr int64_t kRanges = 8;  // At most, for each thread.

  void Run(int64_t tasks, Sharing sharing, const void* body, void (*call)(const void*, Worker&));

  int32_t threads_;
  std::unique_ptr<Pool> pool_;  // Null with one thread.
};

// One thread's part in one Team::Run.
class Worker {
 public:
  // Below Team::threads(), and no other thread's: it picks this one's scratch. The leader's is 0.
  int32_t index() const { return index_; }

  // A body may take a task before it has finished the last. It must not ask again once there is
  // none.
  std::optional<int64_t> Next() {
    if (left_ == 0 && (pool_ == nullptr || !Continue())) return std::nullopt;
    --left_;
    return next_++;
  }

 private:
  friend class Team;

  Worker() = default;

  bool Continue();

  Team::Pool* pool_ = nullptr;  // Null if the leader works alone.
  int32_t index_ = 0;
  int64_t next_ = 0;  // It holds `left_` tasks from this one on.
  int64_t left_ = 0;
};

template <typename Body>
void Team::ForEach(int64_t tasks, const Body& body, Sharing sharing) {
  Run(tasks, sharing, [&](Worker& worker) {
    while (const std::optional<int64_t> task = worker.Next()) body(*task);
  });
}

}  // namespace kvkeep::kernels
