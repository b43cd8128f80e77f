#include "tools/replay/simulation/timed_io.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <utility>

namespace kvkeep::sim {

class TimedIo::Queue final : public TaskQueue {
 public:
  explicit Queue(TimedIo& io) : io_(io) { io_.queues_.push_back(this); }
  ~Queue() override { std::erase(io_.queues_, this); }

  void Post(std::function<void()> task) override { tasks_.emplace_back(io_.now_, std::move(task)); }

  void Drain() override {
    while (!tasks_.empty()) RunNext();
  }

  Instant NextStart() const {
    return tasks_.empty() ? Instant::max() : std::max(tasks_.front().first, free_at_);
  }

  void RunNext() {
    io_.now_ = NextStart();
    const std::function<void()> task = std::move(tasks_.front().second);
    tasks_.pop_front();
    task();
    free_at_ = io_.now_;
  }

 private:
  TimedIo& io_;
  Instant free_at_;
  std::deque<std::pair<Instant, std::function<void()>>> tasks_;  // With when each was posted.
};

std::unique_ptr<TaskQueue> TimedIo::MakeQueue() { return std::make_unique<Queue>(*this); }

Instant TimedIo::NextStart() const {
  return queues_.empty() ? Instant::max() : Next()->NextStart();
}

void TimedIo::RunNext() { Next()->RunNext(); }

TimedIo::Queue* TimedIo::Next() const { return std::ranges::min(queues_, {}, &Queue::NextStart); }

}  // namespace kvkeep::sim
