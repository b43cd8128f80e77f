// Holds an owner to its quota, across all the servers that write for it. The owner's index is one
// key on the server, with each block's size and recency. A block enters the index before it is
// written and leaves after it is deleted, so the index never counts too little. Thread-safe.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <span>

#include "kvkeep/result.h"
#include "lib/store/block_store.h"
#include "lib/store/remote/batch.h"

namespace kvkeep::remote {

class QuotaIndex {
 public:
  struct Entry {
    Digest id;
    int64_t bytes = 0;
  };

  enum class Recency {
    kLatest,       // The first entry as the latest of all.
    kOldestIfNew,  // For blocks that were written with no index.
  };

  // An index lasts for `expiry` after its last entry.
  QuotaIndex(Servers& servers, std::chrono::milliseconds expiry)
      : servers_(servers), expiry_(expiry) {}

  // Counts `entries`, and deletes the owner's least recent blocks until the rest are within quota.
  Status Admit(const OwnerTag& owner, int64_t quota_bytes, std::span<const Entry> entries,
               Recency recency, Deadline deadline);

  // A command that makes one owner's blocks the latest, if Admit has been called for that owner.
  std::optional<Command> Touch(std::span<const BlockName> names) const;

  void Forget(const std::set<OwnerTag>& owners);

  int64_t evicted_blocks() const { return evicted_blocks_; }

 private:
  Servers& servers_;
  const std::chrono::milliseconds expiry_;
  std::atomic<int64_t> evicted_blocks_ = 0;
  mutable std::mutex mutex_;
  std::set<OwnerTag> owners_;
};

}  // namespace kvkeep::remote
