// Erasures whose callers are waiting to hear how far they got. For the engine's thread.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <vector>

#include "kvkeep/tiers.h"
#include "lib/base/instant.h"
#include "lib/manager/slow_tier.h"

namespace kvkeep {

// How long a caller waits for an erasure, and how often a tier is asked about it meanwhile.
inline constexpr std::chrono::seconds kErasureWait{5};
inline constexpr std::chrono::milliseconds kErasurePollInterval{50};

class Erasures {
 public:
  using Callback = std::function<void(const ErasureReport&)>;

  Erasures(bool has_ram, std::vector<SlowTier*> tiers);

  // Memory is erased already, and the slow tiers know what to delete.
  void Watch(Callback done, Instant now);

  // Reports those that every tier has finished or failed, or that have waited long enough.
  void ReportDue(Instant now);

  Instant NextDeadline() const {
    return watches_.empty() ? Instant::max() : std::min(watches_.front().until, poll_at_);
  }

 private:
  struct Watched {
    Callback done;
    Instant until;
    std::vector<int64_t> tickets;  // [tier]
  };

  void Report(const Watched& watched);

  const bool has_ram_;
  const std::vector<SlowTier*> tiers_;
  std::list<Watched> watches_;
  Instant poll_at_;
  std::map<size_t, int64_t> overdue_;  // By tier, the last ticket that was reported as pending.
};

}  // namespace kvkeep
