// A thread that runs only on a core that nothing else wants. A step waits for the slowest of its
// threads, so work at any other priority would delay every request's tokens. Thread-safe.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>

namespace kvkeep {

class IdleThread {
 public:
  // Does a short piece of work, and says whether that was the last. Tasks take turns.
  using Task = std::function<bool()>;

  void Post(Task task);

 private:
  void Run(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<Task> tasks_;
  std::jthread thread_{std::bind_front(&IdleThread::Run, this)};
};

}  // namespace kvkeep
