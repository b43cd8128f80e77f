// The stored blocks, in memory: by name, recency, owner, age and address. Thread-safe, and does no
// I/O. Only the writer adds and takes blocks, so the pointers that it is given stay valid for it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "lib/policy/tier_policy.h"
#include "lib/store/disk/index_file.h"

namespace kvkeep::disk {

class Catalog {
 public:
  // Of a record, only `recency` changes while it is here; read that through Copy.
  using Block = const IndexedBlock*;

  explicit Catalog(std::chrono::milliseconds ttl) : ttl_(ttl) {}

  // Which of `names` are here and unexpired. Those become the most recent, the first most of all.
  std::vector<bool> Touch(std::span<const BlockName> names);
  std::vector<bool> Peek(std::span<const BlockName> names);  // Leaves their order as it is.

  // Null if the block is absent or expired. Otherwise Take waits until it is unpinned.
  Block Pin(const BlockName& name);
  void Unpin(std::span<const Block> blocks);

  // Adds a block as the most recent. Keeps its recency if that is the highest.
  void Add(IndexedBlock block);
  // Hides a block, and waits for its readers to leave.
  IndexedBlock Take(Block block);
  void Move(Block block, int64_t slot);
  IndexedBlock Copy(Block block) const;
  // The blocks touched since the last call.
  std::vector<Block> TakeTouched();

  // As in BlockStore.
  void Watch(const BlockWatcher& watcher);
  void EvictBy(const std::shared_ptr<TierPolicy>& policy);
  void SetKeys(std::span<const BlockName> names, std::span<const Digest> keys);

  // Each is null if there is no such block.
  Block Find(const Digest& id) const;  // Expired or not.
  Block Victim();
  Block LeastRecent() const;
  Block LeastRecentOf(const OwnerTag& owner) const;
  Block AnyExpired() const;
  Block LastInFile(int file) const;
  Block LeastRecentBeside(std::span<const Extent> holes) const;

  std::vector<Block> MostRecentFirst() const;
  std::set<OwnerTag> Owners() const;
  std::vector<std::string> NumericsIds() const;
  bool IsExpired(WallTime used_at) const;
  int64_t PagesOf(const OwnerTag& owner) const;
  int64_t pages() const;
  int64_t size() const;

 private:
  struct Entry : IndexedBlock {
    std::list<Block>::iterator in_all;
    std::list<Block>::iterator in_owner;
    std::list<Block>* owned = nullptr;  // Its owner's.
    uint64_t key = 0;                   // These two are the policy's.
    KeyId key_id = kNoId;
    mutable int readers = 0;
    mutable bool touched = false;  // Whether it is in touched_.
  };
  struct Owner {
    std::list<Block> blocks;  // Most recent first.
    int64_t pages = 0;
  };

  Entry* FindVisible(const BlockName& name);
  void Enrol(Entry& entry, uint64_t key);
  void Withdraw(const Entry& entry);

  const std::chrono::milliseconds ttl_;
  mutable std::mutex mutex_;
  std::condition_variable unpinned_;
  BlockWatcher watcher_;
  std::shared_ptr<TierPolicy> policy_;  // May be null.
  std::vector<Block> by_key_id_;
  std::unordered_map<Digest, Entry, DigestHash> entries_;
  std::list<Block> all_;  // Most recent first.
  std::map<OwnerTag, Owner> owners_;
  std::set<std::pair<WallTime, Block>> by_age_;  // Empty without a TTL.
  std::map<int64_t, Block> by_address_;          // One item for each extent.
  std::map<std::string, int64_t> blocks_by_numerics_id_;
  std::unordered_set<Block> touched_;
  int64_t pages_ = 0;
  int64_t recency_ = 0;
};

}  // namespace kvkeep::disk
