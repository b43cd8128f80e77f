#include "chat/idle_thread.h"

#include <pthread.h>
#include <sched.h>

#include <utility>

namespace kvkeep {

void IdleThread::Post(Task task) {
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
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
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    if (!task()) Post(std::move(task));
  }
}

}  // namespace kvkeep
