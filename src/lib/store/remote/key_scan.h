// A server has no index by owner or by age, so erasure and limits go through its keys with SCAN.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/block_store.h"
#include "lib/store/remote/batch.h"
#include "lib/store/remote/format.h"
#include "lib/store/remote/quota_index.h"

namespace kvkeep::remote {

// Goes through the keys that have a prefix, on every primary. It keeps its cursors between calls,
// so that they get through a key space of any size. Not thread-safe.
class KeyScan {
 public:
  // A key may come twice. If this fails, its keys come again.
  using Handler = std::function<Status(std::span<const std::string> keys)>;

  enum class Pace {
    kToTheDeadline,  // And fails there.
    kInSlices,       // Pauses a quarter of the way to it, to leave time for other work.
  };

  KeyScan(std::string prefix, Pace pace) : prefix_(std::move(prefix)), pace_(pace) {}

  // Returns whether the pass is complete. The call after that starts another.
  Result<bool> Continue(Servers& servers, Deadline deadline, const Handler& handler);

 private:
  Status Scan(Servers& servers, Deadline pause_at, Deadline deadline, const Handler& handler);
  // Scans a little of each of `nodes`, and takes those that are done or have failed out of it.
  Status Step(Servers& servers, std::set<Endpoint>& nodes, Deadline deadline,
              const Handler& handler);

  std::string prefix_;
  Pace pace_;
  std::map<Endpoint, std::string> cursors_;  // Of the nodes that are not done.
};

// Deletes all the blocks of some owners, in one scan. A call that runs out of time is carried on by
// the next for the same owners. Thread-safe.
class OwnerEraser {
 public:
  explicit OwnerEraser(Servers& servers) : servers_(servers) {}

  Status Erase(const std::set<OwnerTag>& owners, Deadline deadline);

 private:
  struct Pass {
    KeyScan scan;
    bool found_any = false;
  };

  Pass TakePass(const std::set<OwnerTag>& owners);

  Servers& servers_;
  std::mutex mutex_;
  std::map<std::set<OwnerTag>, Pass> interrupted_;
};

// Brings blocks that were written under other limits under ours: shortens their expiry to the TTL,
// and counts them against their owner's quota. Not thread-safe.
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
