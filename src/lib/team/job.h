// What the threads of a team keep of a job. Private to this folder.
#pragma once

#include <hwy/cache_control.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "lib/team/team.h"

namespace kvkeep::kernels {

inline constexpr int64_t kCacheLineBytes = 64;
inline constexpr int64_t kLinesPerPoll = 8;
inline constexpr int64_t kMaxReadAheadBytes = int64_t{192}
                                              << 10;  // Well within a second-level cache.

// One Team::Run, in a word that can be read at once. Jobs are told apart by 32 bits of their count.
class Job {
 public:
  static constexpr int64_t kMaxTasks = INT32_MAX;

  explicit Job(uint64_t word = 0) : word_(word) {}

  Job Next(int64_t tasks, Sharing sharing) const {
    return Job((stamp() + kOneStamp) | tasks << 1 | (sharing == Sharing::kNear ? 1 : 0));
  }

  uint64_t word() const { return word_; }
  uint64_t stamp() const { return word_ & -kOneStamp; }
  uint32_t tasks() const { return static_cast<uint32_t>(word_) >> 1; }
  bool near() const { return (word_ & 1) != 0; }

 private:
  static constexpr uint64_t kOneStamp = uint64_t{1} << 32;

  uint64_t word_;
};

// A thread's way through the shares of a job, from its own on.
struct Walk {
  Job job;
  int32_t step = 0;
  int32_t reach = 0;  // It stops before this step.
  // The share of this step is `size` tasks, `stride` apart.
  int32_t owner = 0;
  uint32_t size = 0;
  uint32_t first = 0;
  uint32_t stride = 0;
};

// Prefetches from one thread's share of the bytes that were last hinted at: the start of each
// quarter, since a core reads memory fastest in four streams.
class ShareReader {
 public:
  void Aim(uintptr_t start, int64_t bytes, int32_t index, int32_t threads) {
    if (start == start_) return;
    start_ = start;
    quarter_ = bytes / threads / kStreams;
    next_ = start + kStreams * quarter_ * index;
    end_ = next_ + std::min(quarter_, kMaxReadAheadBytes / kStreams);
  }

  // Takes about as long as a pause, whose place it takes.
  void FetchOrPause() {
    if (next_ >= end_) return hwy::Pause();
    for (int64_t line = 0; line < kLinesPerPoll / kStreams; ++line, next_ += kCacheLineBytes) {
      for (int64_t stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(std::bit_cast<const void*>(next_ + stream * quarter_), /*rw=*/0,
                           /*locality=*/2);
      }
    }
  }

 private:
  static constexpr int64_t kStreams = 4;

  uintptr_t start_ = 0;
  int64_t quarter_ = 0;
  uintptr_t next_ = 0;
  uintptr_t end_ = 0;
};

}  // namespace kvkeep::kernels
