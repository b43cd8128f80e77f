// Keeps jobs of a worse priority from starving. Once the oldest of them has made no progress for
// the aging time it is aged: it takes precedence over all until it has generated a token, and for a
// tenth of the aging time more. The next turn comes an aging time later, so a backlog cannot take
// over.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>

#include "lib/base/instant.h"
#include "lib/schedule/job.h"

namespace kvkeep {

class Aging {
 public:
  explicit Aging(std::chrono::milliseconds aging_time) : aging_time_(aging_time) {}

  // It borrows every job from Add to Remove.
  void Add(Job& job);
  void Remove(const Job& job);

  void Update(Instant now);

  Job* aged() const { return turn_ ? turn_->job : nullptr; }
  int32_t num_background() const;

  // An aged job that does not fit lets others start, since it may be waiting for a long reply
  // anyway. If only those that have started since are in its way, it may keep more from starting,
  // for a time that doubles whenever it was too short.
  bool StartedSince(const Job& job) const { return job.started_at() > turn_->waits_since; }
  bool HoldsOthersBack(Instant now);

 private:
  struct Turn {
    Job* job;
    int32_t tokens_at_start;
    Instant waits_since;
    Instant::duration hold_time;
    std::optional<Instant> hold_ends_at;
    std::optional<Instant> ends_at;
  };

  const Instant::duration aging_time_;
  std::map<int32_t, std::map<RequestId, Job*>> by_priority_;  // None is empty.
  std::optional<Turn> turn_;
  Instant next_at_ = Instant::min();
};

}  // namespace kvkeep
