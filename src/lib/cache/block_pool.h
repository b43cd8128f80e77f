// Blocks of several sizes, drawn on demand from one budget of bytes, and the index of their keys.
//
// A block is held while it has a lease. When its last lease goes it is cached if it has a key, and
// free otherwise. Not thread-safe; the pool must outlive its leases.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "lib/base/id_list.h"
#include "lib/base/instant.h"
#include "lib/cache/accounts.h"
#include "lib/cache/block.h"
#include "lib/cache/block_memory.h"
#include "lib/cache/eviction_policy.h"

namespace kvkeep {

class BlockPool;

// Holds one block, or nothing.
class BlockLease {
 public:
  BlockLease() = default;
  BlockLease(BlockLease&& other) noexcept
      : pool_(std::exchange(other.pool_, nullptr)), id_(other.id_) {}
  BlockLease& operator=(BlockLease&& other) noexcept;
  ~BlockLease() { Reset(); }

  explicit operator bool() const { return pool_ != nullptr; }
  BlockId id() const { return id_; }

  // Another lease on the same block.
  BlockLease Share() const;
  void Reset();

 private:
  friend class BlockPool;
  BlockLease(BlockPool* pool, BlockId id) : pool_(pool), id_(id) {}

  BlockPool* pool_ = nullptr;
  BlockId id_{};
};

class BlockPool {
 public:
  // Called just before a block loses its key, while its bytes are whole. It must not change this
  // pool.
  using UnpublishListener = std::function<void(BlockId id, RemovalCause cause)>;

  // Leases that end while this lives are one sequence's, last block first. Nothing else may be done
  // to the pool meanwhile.
  class ChainRelease {
   public:
    explicit ChainRelease(BlockPool& pool) : pool_(pool) { ++pool_.open_chains_; }
    ChainRelease(const ChainRelease&) = delete;
    ChainRelease& operator=(const ChainRelease&) = delete;
    ~ChainRelease() {
      if (--pool_.open_chains_ == 0) pool_.EndChain();
    }

   private:
    BlockPool& pool_;
  };

  BlockPool(const std::vector<int64_t>& size_class_bytes, int64_t capacity_bytes,
            BlockMemory& memory, std::unique_ptr<EvictionPolicy> policy = MakeLruPolicy());
  BlockPool(const BlockPool&) = delete;
  BlockPool& operator=(const BlockPool&) = delete;
  ~BlockPool();

  void set_listener(UnpublishListener listener) { listener_ = std::move(listener); }

  // Hears of each key that comes or goes. It must not use this pool.
  using KeyWatcher = std::function<void(const BlockKey& key, bool present)>;
  void set_key_watcher(KeyWatcher watcher) { key_watcher_ = std::move(watcher); }

  // The time with which blocks are stamped as they are released.
  void set_time(Instant time) {
    time_ = time;
    policy_->set_time(time);
  }

  // Only while no block has a key.
  void set_policy(std::unique_ptr<EvictionPolicy> policy) { policy_ = std::move(policy); }
  EvictionPolicy& policy() { return *policy_; }

  int64_t capacity_bytes() const { return capacity_bytes_; }
  int64_t held_bytes() const { return held_bytes_; }
  int64_t cached_bytes() const { return cached_bytes_; }
  int64_t retained_bytes() const { return accounts_.retained_bytes(); }  // Held or cached.
  int64_t free_bytes() const { return available_bytes() - cached_bytes_; }
  int64_t available_bytes() const { return capacity_bytes_ - held_bytes_; }

  // A block with no key. Its size must be within available_bytes().
  BlockLease Allocate(int32_t size_class);

  // Gives a block its key, after which it is immutable. If another block has that key already, the
  // lease moves to that one.
  void Publish(BlockLease& lease, const BlockKey& key, const CacheOwner& owner);

  // Makes the block the lease's own: copies it if it is shared, and takes its key away if it is
  // not. A copy must fit.
  void MakeWritable(BlockLease& lease);

  // These take keys away. A cached block becomes free at once, and a held one when it is released.
  void Drop(BlockId id, RemovalCause cause = RemovalCause::kDropped);
  void DropOwner(uint32_t owner_id);
  void DropAll();

  // Ends retention that is due, drops cached blocks that were released before `cutoff`, and evicts
  // the oldest of any owner whose cached blocks are over its quota.
  void Trim(Instant cutoff);

  // Of a block that has a key. Does nothing while it is held or retained.
  void EvictIfCached(BlockId id);

  // As in EvictionPolicy. Does nothing for a block without a key.
  void Expect(BlockId id) {
    if (accounts_.has_key(id)) policy_->Expect(id);
  }

  // A held block with a key is part of a checkpoint. The policy hears only of the last part.
  void Describe(BlockId id, const CheckpointTraits& traits, bool is_last);
  std::optional<Lineage> NoteReturn(const BlockKey& key) { return policy_->NoteReturn(key); }

  // Evicts until no more than `bytes` are cached.
  void EvictDownTo(int64_t bytes);

  // Until then, these keyed blocks are evicted only when no other block is left to evict. They are
  // one sequence's, last block first. Retention is never shortened, but ends early for what an
  // owner retains beyond its quota, and for the owner that retains most while all are over the
  // limit. It does not hold off expiry.
  void Retain(std::span<const BlockId> chain, Instant until);
  void set_retention_limit(int64_t bytes) { retention_limit_bytes_ = bytes; }

  std::optional<BlockId> Find(const BlockKey& key) const;
  BlockLease Acquire(BlockId id);

  int32_t holders(BlockId id) const { return blocks_[Index(id)].holders; }
  BlockPlace place(BlockId id) const { return blocks_[Index(id)].place; }
  int64_t bytes(BlockId id) const { return classes_[place(id).size_class].bytes; }
  bool has_key(BlockId id) const { return accounts_.has_key(id); }
  bool is_rolling(BlockId id) const { return blocks_[Index(id)].is_rolling; }
  int64_t rolling_bytes() const { return rolling_bytes_; }
  int64_t keyed_bytes(int32_t size_class) const { return classes_[size_class].keyed_bytes; }
  int64_t evictions() const { return evictions_; }

  // Counts every block afresh, and aborts unless free + cached + held is the capacity.
  void CheckInvariants() const;

  // Of a block that has a key.
  const BlockKey& key(BlockId id) const { return blocks_[Index(id)].key; }
  const CacheOwner& owner(BlockId id) const { return accounts_.owner(id); }
  Instant used_at(BlockId id) const;
  std::optional<Instant> retained_until(BlockId id) const { return accounts_.retained_until(id); }

 private:
  friend class BlockLease;

  struct Block {
    BlockPlace place;
    int32_t holders = 0;
    bool is_rolling = false;  // Part of a checkpoint of that kind.
    BlockKey key{};
  };

  struct SizeClass {
    int64_t bytes = 0;
    int32_t slots = 0;
    int64_t keyed_bytes = 0;
    std::vector<BlockId> free_resident;  // Free, with memory still behind them.
    std::vector<BlockId> free_discarded;
  };

  void Release(BlockId id);
  void Uncache(BlockId id, bool used);
  void Offer(BlockId id);
  void EndChain();
  void EndLapsedRetention();
  void Unpublish(BlockId id, RemovalCause cause);
  void SetRolling(BlockId id, bool is_rolling);
  void Free(BlockId id);
  void AddResidentSlot(int32_t size_class);

  const int64_t capacity_bytes_;
  BlockMemory& memory_;
  std::unique_ptr<EvictionPolicy> policy_;
  UnpublishListener listener_;
  KeyWatcher key_watcher_;
  Instant time_;
  std::vector<SizeClass> classes_;
  std::vector<Block> blocks_;
  IdIndex index_;
  Accounts accounts_;
  int32_t open_chains_ = 0;
  std::vector<BlockId> chain_;           // Cached, and not yet known to the policy.
  std::optional<BlockId> chain_parent_;  // The block that stayed behind after them.
  int64_t candidates_ = 0;               // The policy's.
  int64_t retention_limit_bytes_ = capacity_bytes_;
  int64_t evictions_ = 0;
  int64_t held_bytes_ = 0;
  int64_t cached_bytes_ = 0;
  int64_t rolling_bytes_ = 0;
  int64_t resident_bytes_ = 0;  // Held, cached and free_resident. Never above the capacity.
};

}  // namespace kvkeep
