// A host's RAM tier: sealed blocks of any size, which stay in the arena after they have passed
// through it, until a TierPolicy has them evicted. An engine's RamStore cannot serve here, since
// its blocks are of fixed sizes, in the clear, and one thread's. Thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kvkeep/tiers.h"
#include "lib/host/arena.h"
#include "lib/host/waiting_line.h"
#include "lib/policy/tier_policy.h"

namespace kvkeep {

class RamTier {
 public:
  using Block = std::shared_ptr<const StoredBlock>;

  // Borrows the policy, and the arena, which has room besides `capacity_bytes`. That may be 0.
  RamTier(Arena& arena, int64_t capacity_bytes, std::chrono::milliseconds ttl, TierPolicy& policy)
      : arena_(arena), policy_(policy), capacity_bytes_(capacity_bytes), ttl_(ttl) {}

  int64_t capacity_bytes() const { return capacity_bytes_; }

  // Room for a block, made by evicting if need be. Null if blocks in transit leave none in time.
  // A caller that `holds_blocks` goes first, since those who wait may be waiting for them.
  Arena::Block Allocate(int64_t bytes, Deadline deadline, bool holds_blocks = false);

  // Keeps the block as the most recent, unless it is larger than the tier or the quota. Returns
  // whether a block of its name is here now.
  bool Put(Block block, int64_t quota_bytes);

  // These treat recency as BlockStore::Contains does. A block that is absent is null.
  std::vector<bool> Contains(std::span<const BlockName> names, Recency recency);
  std::vector<Block> Find(std::span<const BlockName> names);

  // A block that the disk has declined keeps the quota of its write, until it is taken once.
  struct Declined {
    Block block;
    int64_t quota_bytes = 0;
  };
  void MarkDeclined(const BlockName& name, int64_t quota_bytes);
  std::optional<Declined> TakeDeclined(const BlockName& name);

  void Remove(const BlockName& name);
  void RemoveOwner(const OwnerTag& owner);
  void Expire();

  void AddStats(TierStats& stats) const;

 private:
  struct Entry;
  using Order = std::list<Entry*>;  // Most recent first. It decides within a quota.
  struct Owned {
    Order order;
    int64_t bytes = 0;
  };
  struct Entry {
    Block block;
    Owned* owned = nullptr;
    KeyId key_id = kNoId;
    std::optional<int64_t> declined_quota_bytes;
    Order::iterator in_owner;
  };

  Arena::Block AwaitRoom(int64_t bytes, Deadline deadline, bool holds_blocks);
  bool EvictRun(int64_t bytes);

  // The caller holds the lock.
  Entry* FindVisible(const BlockName& name, WallTime cutoff, Recency recency);
  WallTime Cutoff() const;
  Entry& Victim();
  void Drop(const Entry& entry);
  void Evict(const Entry& entry);
  std::optional<int64_t> FindIdleRun(int64_t from, int64_t to, int64_t bytes) const;
  int64_t IdleSince(int64_t begin, int64_t end) const;

  Arena& arena_;
  TierPolicy& policy_;
  const int64_t capacity_bytes_;
  const std::chrono::milliseconds ttl_;
  WaitingLine line_;
  mutable std::mutex mutex_;
  std::unordered_map<Digest, Entry, DigestHash> entries_;
  std::vector<Entry*> by_key_id_;
  std::map<OwnerTag, Owned> owners_;
  std::map<int64_t, Entry*> by_offset_;
  std::set<std::pair<WallTime, const Entry*>> by_age_;  // Empty without a TTL.
  int64_t bytes_ = 0;
  int64_t written_bytes_ = 0;
  int64_t evicted_blocks_ = 0;
};

}  // namespace kvkeep
