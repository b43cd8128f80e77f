// Goes through a store at the start, and now and then, for blocks that were written under another
// TTL or quota: by an earlier run, or by a replica with other settings. It leaves the blocks of
// other cache keys alone. For the store's writer.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "lib/base/instant.h"
#include "lib/store/tier_link.h"

namespace kvkeep {

class LimitSweep {
 public:
  explicit LimitSweep(TierLink& link) : link_(link) {}

  // Does a part of a sweep, if one is due.
  void Continue();

 private:
  Result<bool> Advance(Deadline deadline);

  TierLink& link_;
  std::optional<std::map<OwnerTag, int64_t>> quota_bytes_;  // Of each owner, once they are listed.
  Instant due_at_ = Instant::min();
  Instant::duration spent_{0};  // On this sweep.
};

}  // namespace kvkeep
