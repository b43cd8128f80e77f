// Threads that sleep until a kernel needs them. Thread-safe.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "lib/attention/team.h"

namespace kvkeep {

class ThreadTeam {
 public:
  using Kernel = std::function<void(kernels::Worker)>;

  // `threads` counts the caller of Run.
  explicit ThreadTeam(int32_t threads);

  int32_t threads() const { return threads_; }

  // Runs on the caller's thread alone unless the work is `worth_sharing` and the team is idle. No
  // kernel's result depends on which it is.
  void Run(bool worth_sharing, const Kernel& kernel);

 private:
  void Serve(const std::stop_token& stop, int32_t index);

  const int32_t threads_;
  kernels::Team team_;
  std::mutex in_use_;
  std::mutex mutex_;  // For the rest.
  std::condition_variable_any started_;
  std::condition_variable finished_;
  const Kernel* kernel_ = nullptr;
  int64_t runs_ = 0;
  int32_t unfinished_ = 0;
  std::vector<std::jthread> helpers_;  // Last, so that they end first.
};

}  // namespace kvkeep
