// One sequence's recurrent state: a block of each state group, which steps update in place.
//
// A state that has a key is a checkpoint, and one that forks share is as immutable. A step then
// reads it and writes another, so neither a checkpoint nor a fork ever costs a copy. A checkpoint
// is cached from the next step on, and gives way like any block, unless it is pinned.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "lib/cache/block_pool.h"
#include "lib/cache/checkpoint.h"
#include "lib/cache/kv_cache.h"

namespace kvkeep {

// Where a method takes `parent`, that is the attention block which ends with the state that it lets
// go of, or an empty lease. Eviction keeps that block for as long as the checkpoint.
class RecurrentState {
 public:
  explicit RecurrentState(KvCache& cache) : cache_(&cache) {}
  RecurrentState(RecurrentState&&) = default;
  RecurrentState& operator=(RecurrentState&&) = delete;
  ~RecurrentState() = default;

  // [state group] What a reserved step reads, which is nothing at position 0, and what it writes.
  std::span<const BlockLease> before() const { return current_; }
  std::span<const BlockLease> after() const { return next_.empty() ? current_ : next_; }

  // Whether it is whole and has no key. A step that was to update it in place may have failed.
  bool can_be_published() const { return !current_.empty() && !is_being_written_ && !has_key(); }

  // What the next step cannot do without.
  int64_t BytesToReserve() const;
  // Whether it may become the rolling checkpoint, under this key.
  bool CanRoll(const Digest& chain_key) const;
  bool is_shared() const;

  // BytesToReserve must be available. With `keep`, a checkpoint stays one if there is room.
  void Reserve(bool keep);
  void Unreserve() { next_.clear(); }
  void Commit(const BlockLease& parent);

  // Makes it a checkpoint, in the place of the rolling one if there is any.
  void Publish(const Digest& chain_key, const CacheOwner& owner, const CheckpointTraits& traits);

  // Makes the rolling checkpoint one that stays. False if there is none, or the pool has lost it.
  bool KeepRolling(const CheckpointTraits& traits, const BlockLease& parent);

  // Takes up a checkpoint that the pool has. Only after Release.
  void Adopt(const Digest& chain_key, const CheckpointTraits& traits);

  // The present state is a checkpoint, and has a further reason to be one.
  void Describe(const CheckpointTraits& traits) { Describe(current_, traits); }

  // Holds the checkpoint that a reserved step goes on from. Only after Unpin. False if the step has
  // had to write over it.
  bool Pin();
  void Unpin(const BlockLease& parent) { LetGo(pinned_, parent); }
  int64_t BytesFreedByUnpin() const;

  // Only after Unpin.
  void Release(const BlockLease& parent);

  // Shares the present state with one that has none.
  void ShareWith(RecurrentState& fork) const;

 private:
  using Leases = std::vector<BlockLease>;  // [state group], or empty.

  bool has_key() const;
  BlockKey KeyOf(const Digest& chain_key, size_t state_group) const;
  Leases TakeRolling();
  void Describe(const Leases& leases, const CheckpointTraits& traits);
  void LetGo(Leases& leases, const BlockLease& parent);

  KvCache* cache_;
  Leases current_;
  Leases next_;
  Leases pinned_;
  bool is_being_written_ = false;
  std::vector<BlockKey> rolling_;  // [state group], or empty. It is cached, so it may be gone.
};

}  // namespace kvkeep
