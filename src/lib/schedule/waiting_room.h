// The order in which waiting jobs are offered a place. It borrows them. Not thread-safe.
//
// Within a priority, tenants take turns, and a tenant's job with more of its prompt cached goes
// first. A job that does not fit may be passed, but only so often and for so long. Then it is
// senior, as a preempted job is from the start, and nobody of its priority or worse starts before
// it.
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

inline constexpr int32_t kMaxPasses = 64;
inline constexpr std::chrono::seconds kMaxPassTime{5};

class WaitingRoom {
 public:
  void AddNew(Job& job);
  // A fork for which there is no place waits its tenant's turn, as a request of its own would.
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
  FairQueue new_jobs_;  // Those that have never had a place.
  FairQueue refusable_;
  std::set<std::pair<int32_t, RequestId>> seniors_;  // By priority, then age.
};

}  // namespace kvkeep
