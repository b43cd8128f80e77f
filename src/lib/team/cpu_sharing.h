// How a team's helpers share CPUs with each other and with other work. Private to this folder.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

namespace kvkeep::kernels {

using std::chrono::nanoseconds;

// The CPU on which each thread of a team was last seen. A thread passes its own index.
class Placement {
 public:
  explicit Placement(int32_t threads);

  void Note(int32_t index);
  void NoteAsleep(int32_t index);

  bool IsOnLeadersCpu() const;
  bool SharesCpu(int32_t index) const;

  // Of two threads on one CPU, the later moves to one that the team does not use. False if this is
  // that thread, and there is no such CPU. Its affinity is as before when it returns.
  bool MoveApart(int32_t index);

 private:
  // Whether one of the first `threads`, other than `index`, is on the calling thread's CPU.
  bool MeetsAnyOf(int32_t threads, int32_t index) const;

  std::vector<std::atomic<int32_t>> cpus_;  // Written only on a change, so all caches keep them.
};

// Whether a helper does more good than harm. One that loses its CPU in the middle of a task holds
// up the whole team.
class StallBudget {
 public:
  explicit StallBudget(int32_t threads);

  // The helper has had its CPU for `ran`, and the leader has waited for `stalled` while it had not.
  // Returns for how long it should stay away.
  nanoseconds Charge(nanoseconds ran, nanoseconds stalled);

 private:
  int32_t worth_;  // A stall undoes this many times its length of the helper's work.
  nanoseconds debt_{0};
};

// Of the calling thread.
nanoseconds ThreadCpuTime();

}  // namespace kvkeep::kernels
