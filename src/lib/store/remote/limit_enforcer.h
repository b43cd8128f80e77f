// Brings blocks that were written under other limits under ours: shortens their expiry to the TTL,
// and counts them against their owner's quota. Not thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/remote/format.h"
#include "lib/store/remote/key_scan.h"
#include "lib/store/remote/quota_index.h"

namespace kvkeep::remote {

class LimitEnforcer {
 public:
  using Quotas = std::map<OwnerTag, int64_t>;

  LimitEnforcer(Servers& servers, QuotaIndex& index, std::chrono::milliseconds ttl)
      : servers_(servers), index_(index), ttl_(ttl) {}

  // As BlockStore::EnforceLimits.
  Result<bool> Continue(const Quotas& quota_bytes, Deadline deadline);

 private:
  struct Found {
    BlockName name;
    std::optional<BlockHeader> header;  // Nothing if the block has gone, or is damaged.
    std::chrono::milliseconds expires_in{0};
  };

  Status Enforce(std::span<const std::string> keys, const Quotas& quota_bytes, Deadline deadline);
  Status Inspect(std::vector<Found>& blocks, Deadline deadline);

  Servers& servers_;
  QuotaIndex& index_;
  const std::chrono::milliseconds ttl_;
  KeyScan scan_{BlockPrefix(), KeyScan::Pace::kInSlices};
};

}  // namespace kvkeep::remote
