// A thread that runs only on a core that nothing else wants. A step waits for the slowest of its
// threads, so work at any other priority would delay every request's tokens. Thread-safe.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>

namespace kvkeep {

class IdleThread {
 public:
  // Does a short piece of work, and says whether that was the last. The task that has
  // had least time goes next, so a short one does not wait for long ones to end.
  using Task = std::function<bool()>;

  void Post(Task task);

 private:
  void Run(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::multimap<std::chrono::nanoseconds, Task> tasks_;
  std::jthread thread_;  // From the first task on.
};

// One for each tenant that needs one, so that the system shares the time between tenants.
class IdleThreads {
 public:
  IdleThread& Of(const std::string& tenant) {
    const std::scoped_lock lock(mutex_);
    return threads_[tenant];
  }

 private:
  std::mutex mutex_;
  std::map<std::string, IdleThread> threads_;
};

}  // namespace kvkeep
