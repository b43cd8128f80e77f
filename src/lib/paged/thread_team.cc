#include "lib/paged/thread_team.h"

namespace kvkeep {

ThreadTeam::ThreadTeam(int32_t threads) : threads_(threads) {
  for (int32_t index = 1; index < threads; ++index) {
    helpers_.emplace_back([this, index](const std::stop_token& stop) { Serve(stop, index); });
  }
}

void ThreadTeam::Run(bool worth_sharing, const Kernel& kernel) {
  std::unique_lock in_use(in_use_, std::defer_lock);
  if (!worth_sharing || helpers_.empty() || !in_use.try_lock()) {
    kernels::Team alone;
    kernel({alone, 0, 1});
    return;
  }
  std::unique_lock lock(mutex_);
  kernel_ = &kernel;
  ++runs_;
  unfinished_ = threads_ - 1;
  lock.unlock();
  started_.notify_all();
  kernel({team_, 0, threads_});
  lock.lock();
  finished_.wait(lock, [this] { return unfinished_ == 0; });
}

void ThreadTeam::Serve(const std::stop_token& stop, int32_t index) {
  std::unique_lock lock(mutex_);
  for (int64_t run = 1; started_.wait(lock, stop, [&] { return runs_ == run; }); ++run) {
    const Kernel& kernel = *kernel_;
    lock.unlock();
    kernel({team_, index, threads_});
    lock.lock();
    if (--unfinished_ == 0) finished_.notify_one();
  }
}

}  // namespace kvkeep
