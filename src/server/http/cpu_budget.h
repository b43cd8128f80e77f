// An allowance of an eighth of one core, of which up to 100 ms can be saved. Not thread-safe.
#pragma once

#include <algorithm>
#include <chrono>
#include <ctime>

#include "lib/base/instant.h"

namespace kvkeep {

// What a thread has used. Unlike the time that has passed, it does not grow with the machine's
// load.
inline std::chrono::nanoseconds CpuTime(clockid_t thread = CLOCK_THREAD_CPUTIME_ID) {
  timespec time{};
  clock_gettime(thread, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

class CpuBudget {
 public:
  void Charge(std::chrono::nanoseconds used, Instant now) {
    ready_at_ = std::max(ready_at_, now - kShares * kMaxSaved) + kShares * used;
  }

  // From when some of the allowance is left.
  Instant ready_at() const { return ready_at_; }

 private:
  static constexpr int kShares = 8;
  static constexpr std::chrono::milliseconds kMaxSaved{100};

  Instant ready_at_;
};

}  // namespace kvkeep
