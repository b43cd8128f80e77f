// The threads that run one kernel together. They belong to the caller: each of them calls the
// kernel with the same arguments and its own `Worker`. A kernel returns once all have finished, so
// its outputs may be read, and its scratch reused, at once.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

namespace kvkeep::kernels {

// What the threads share. It serves one kernel at a time, with any number of threads each time.
class Team {
 private:
  friend class Worker;

  static constexpr int32_t kMaxShares = 256;

  // A line of its own, since moving one between a server's cores takes up to 400 ns.
  struct alignas(64) Counter : std::atomic<int64_t> {};

  Counter tasks_taken_;
  Counter arrivals_;  // How many threads wait, below a bit that flips at each barrier.
  std::array<Counter, kMaxShares> tasks_left_;           // Of each thread's share.
  std::array<std::atomic<int32_t>, kMaxShares> cpus_{};  // Where each last came to a barrier.
};

// One thread's place in a team. A cheap value.
class Worker {
 public:
  Worker(Team& team, int32_t index, int32_t count) : team_(&team), index_(index), count_(count) {}

  int32_t index() const { return index_; }
  int32_t count() const { return count_; }

  // This thread's even share [first, end) of `items`, for work that is short and alike.
  std::pair<int64_t, int64_t> ShareOf(int64_t items) const {
    return {items * index_ / count_, items * (index_ + 1) / count_};
  }

  // Waits for all `count` threads. Spins, and yields to those on the same CPU, so
  // threads may outnumber cores.
  void Barrier() const;

  // Runs `body(task)` once for each task in [0, tasks), on whichever thread is free, and ends with
  // a barrier. Each thread sees its tasks in rising order.
  template <typename Body>
  void ForEach(int64_t tasks, const Body& body) const {
    for (int64_t task = index_; task < tasks;) {
      body(task);
      if (tasks <= count_) break;
      task = count_ + team_->tasks_taken_.fetch_add(1, std::memory_order_relaxed);
    }
    Barrier();
  }

  // The same in no order, for tasks that are alike. A thread does its own share, whose data it is
  // likely to have in its cache, and then helps with those of a few neighbours.
  template <typename Body>
  void ForEachNear(int64_t tasks, const Body& body) const {
    if (tasks <= count_ || count_ > Team::kMaxShares) return ForEach(tasks, body);
    const auto [own_first, own_end] = ShareOf(tasks);
    team_->tasks_left_[index_].store(own_end - own_first, std::memory_order_relaxed);
    for (int32_t step = 0; step < std::min(count_, kNeighbours + 1); ++step) {
      const int32_t owner = (index_ + step) % count_;
      const int64_t end = Worker(*team_, owner, count_).ShareOf(tasks).second;
      // Until its owner sets it, a count is at zero or below.
      std::atomic<int64_t>& left = team_->tasks_left_[owner];
      for (int64_t was = 0; (was = left.fetch_sub(1, std::memory_order_relaxed)) > 0;)
        body(end - was);
    }
    Barrier();
  }

 private:
  static constexpr int32_t kNeighbours = 3;

  int32_t NoteCpu() const;
  bool SharesCpu() const;

  Team* team_;
  int32_t index_;
  int32_t count_;
};

}  // namespace kvkeep::kernels
