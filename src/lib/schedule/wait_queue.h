// Who goes next, and why none starves. Both classes borrow their jobs. Not thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "lib/base/instant.h"
#include "lib/schedule/fair_queue.h"
#include "lib/schedule/job.h"

namespace kvkeep {

// The order in which waiting jobs are offered a slot.
//
// Within a priority, tenants are served fairly, and a tenant's job with more of its prompt cached
// goes first. A job that does not fit may be passed, but only so often and for so long. Then it has
// a reservation, as a preempted job has from the start: nobody of its priority or worse starts
// before it.
class WaitQueue {
 public:
  void AddNew(Job& job);
  // A fork for which there is no slot is queued under its tenant, as a request of its own would.
  void AddFork(Job& job);
  void AddPreempted(Job& job);
  void Remove(const Job& job);  // If it is here.

  // Removes a job that is starting. `cost` counts against its tenant if it is new.
  void Admit(const Job& job, int64_t cost);

  // Offers jobs to `fits` in order, and returns the first that it takes, or null.
  Job* Choose(Instant now, const std::function<bool(const Job&)>& fits);

  bool contains(RequestId id) const { return entries_.contains(id); }
  int32_t size() const { return static_cast<int32_t>(entries_.size()); }

  // Those that have never been admitted, and nor has any other of their group.
  const FairQueue& refusable() const { return refusable_; }

  // The rest of an admitted request cannot be refused, so it counts against its tenant's next
  // requests of that class instead. Returns one of those that are over `max_waiting` in that way.
  std::optional<RequestId> OverBacklog(int32_t max_waiting) const;

 private:
  struct Entry {
    Job* job;
    int32_t passes = 0;
    std::optional<Instant> first_passed_at;
  };

  void NotePassed(RequestId id, Instant now);

  std::map<RequestId, Entry> entries_;
  FairQueue new_jobs_;  // Those that have never had a slot.
  FairQueue refusable_;
  std::set<std::pair<int32_t, RequestId>> reserved_;  // By priority, then age.
};

// Keeps jobs of a worse priority from starving. Once the oldest of them has made no progress for
// the aging time it is aged, and gets a boost: it takes precedence over all until it has generated
// a token, and for a tenth of the aging time more. The next boost comes an aging time later, so a
// backlog cannot take over.
class Aging {
 public:
  explicit Aging(std::chrono::milliseconds aging_time) : aging_time_(aging_time) {}

  // It borrows every job from Add to Remove.
  void Add(Job& job);
  void Remove(const Job& job);

  void Update(Instant now);

  Job* aged() const { return boost_ ? boost_->job : nullptr; }
  int32_t num_background() const;

  // An aged job that does not fit lets others start, since it may be waiting for a long reply
  // anyway. If only those that have started since are in its way, it may keep more from starting,
  // for a time that doubles whenever it was too short.
  bool StartedSince(const Job& job) const { return job.started_at > boost_->waits_since; }
  bool HoldsOthersBack(Instant now);

 private:
  struct Boost {
    Job* job;
    int32_t tokens_at_start;
    Instant waits_since;  // Since the boost began, or its last hold ran out.
    Instant::duration hold_time;
    std::optional<Instant> hold_ends_at;
    std::optional<Instant> ends_at;  // Set once it has generated a token.
  };

  const Instant::duration aging_time_;
  std::map<int32_t, std::map<RequestId, Job*>> by_priority_;  // None is empty.
  std::optional<Boost> boost_;
  Instant next_at_ = Instant::min();  // The earliest time of the next boost.
};

}  // namespace kvkeep
