#include "server/chat/idle_thread.h"

#include <pthread.h>
#include <sched.h>

#include <utility>

namespace kvkeep {

void IdleThread::Post(Task task) {
  {
    const std::scoped_lock lock(mutex_);
    tasks_.emplace(std::chrono::nanoseconds(0), std::move(task));
    if (!thread_.joinable()) thread_ = std::jthread(std::bind_front(&IdleThread::Run, this));
  }
  posted_.notify_one();
}

void IdleThread::Run(const std::stop_token& stop) {
  const sched_param no_priority{};
  pthread_setschedparam(pthread_self(), SCHED_IDLE, &no_priority);
  while (true) {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, stop, [this] { return !tasks_.empty(); });
    if (stop.stop_requested()) return;
    auto [time_had, task] = std::move(*tasks_.begin());
    tasks_.erase(tasks_.begin());
    lock.unlock();
    const auto start = std::chrono::steady_clock::now();
    if (task()) continue;
    lock.lock();
    tasks_.emplace(time_had + (std::chrono::steady_clock::now() - start), std::move(task));
  }
}

}  // namespace kvkeep
