#include "lib/cache/block_pool.h"

#include "lib/base/check.h"

namespace kvkeep {
namespace {

BlockId Pop(std::vector<BlockId>& stack) {
  const BlockId id = stack.back();
  stack.pop_back();
  return id;
}

}  // namespace

BlockLease& BlockLease::operator=(BlockLease&& other) noexcept {
  if (this != &other) {
    Reset();
    pool_ = std::exchange(other.pool_, nullptr);
    id_ = other.id_;
  }
  return *this;
}

BlockLease BlockLease::Share() const {
  return pool_ != nullptr ? pool_->Acquire(id_) : BlockLease();
}

void BlockLease::Reset() {
  if (pool_ != nullptr) std::exchange(pool_, nullptr)->Release(id_);
}

BlockPool::BlockPool(const std::vector<int64_t>& size_class_bytes, int64_t capacity_bytes,
                     BlockMemory& memory, std::unique_ptr<EvictionPolicy> policy)
    : capacity_bytes_(capacity_bytes), memory_(memory), policy_(std::move(policy)) {
  for (const int64_t bytes : size_class_bytes) classes_.push_back({.bytes = bytes});
}

BlockPool::~BlockPool() { KVKEEP_CHECK(held_bytes_ == 0); }

BlockLease BlockPool::Allocate(int32_t size_class) {
  SizeClass& sizes = classes_[size_class];
  KVKEEP_CHECK(sizes.bytes <= available_bytes());
  EvictDownTo(available_bytes() - sizes.bytes);
  if (sizes.free_resident.empty()) AddResidentSlot(size_class);

  const BlockId id = Pop(sizes.free_resident);
  blocks_[Index(id)].holders = 1;
  held_bytes_ += sizes.bytes;
  return {this, id};
}

void BlockPool::Publish(BlockLease& lease, const BlockKey& key, const CacheOwner& owner) {
  KVKEEP_CHECK(lease);
  // Another sequence computed the same block first. Both now share that one, and this is freed.
  if (const std::optional<BlockId> present = Find(key)) {
    lease = Acquire(*present);
    return;
  }
  const BlockId id = lease.id();
  accounts_.Open(id, owner, bytes(id));
  blocks_[Index(id)].key = key;
  classes_[place(id).size_class].keyed_bytes += bytes(id);
  index_.Insert(DigestHash()(key), Index(id));
  if (key_watcher_) key_watcher_(key, /*present=*/true);
  policy_->Publish(id, key);
}

void BlockPool::MakeWritable(BlockLease& lease) {
  KVKEEP_CHECK(lease);
  const BlockId id = lease.id();
  if (holders(id) == 1) {
    // Its key names bytes that are about to change.
    Drop(id);
    return;
  }
  BlockLease copy = Allocate(place(id).size_class);
  memory_.Copy(place(id), place(copy.id()));
  lease = std::move(copy);
}

void BlockPool::Drop(BlockId id, RemovalCause cause) {
  if (accounts_.has_key(id)) Unpublish(id, cause);
}

void BlockPool::DropOwner(uint32_t owner_id) {
  for (uint32_t index = 0; index < blocks_.size(); ++index) {
    const BlockId id{index};
    if (accounts_.has_key(id) && owner(id).id == owner_id) Drop(id);
  }
  accounts_.Erase(owner_id);
}

void BlockPool::DropAll() {
  for (uint32_t index = 0; index < blocks_.size(); ++index) Drop(BlockId{index});
  accounts_.Clear();
}

void BlockPool::Trim(Instant cutoff) {
  EndLapsedRetention();
  accounts_.ForEachDue(cutoff, [this](BlockId id, RemovalCause cause) { Unpublish(id, cause); });
}

void BlockPool::Describe(BlockId id, const CheckpointTraits& traits, bool is_last) {
  SetRolling(id, traits.kind == CheckpointKind::kRolling);
  if (is_last) policy_->Describe(id, traits);
}

void BlockPool::EvictDownTo(int64_t bytes) {
  KVKEEP_CHECK(open_chains_ == 0);
  while (cached_bytes_ > bytes) {
    // Retention is only a preference: it yields when nothing else is left.
    Unpublish(candidates_ > 0 ? policy_->Victim() : accounts_.RetainedVictim(),
              RemovalCause::kEvicted);
  }
}

void BlockPool::EvictIfCached(BlockId id) {
  if (holders(id) == 0 && !retained_until(id)) Unpublish(id, RemovalCause::kEvicted);
}

void BlockPool::Retain(std::span<const BlockId> chain, Instant until) {
  for (const BlockId id : chain) {
    const std::optional<Instant> before = retained_until(id);
    if (!before && holders(id) == 0) {
      policy_->Remove(id, /*used=*/false);
      --candidates_;
    }
    if (before <= until) accounts_.SetRetention(id, until);
  }
  EndLapsedRetention();
}

std::optional<BlockId> BlockPool::Find(const BlockKey& key) const {
  const uint32_t found =
      index_.Find(DigestHash()(key), [&](uint32_t index) { return blocks_[index].key == key; });
  return found == kNoId ? std::nullopt : std::optional(BlockId{found});
}

BlockLease BlockPool::Acquire(BlockId id) {
  if (blocks_[Index(id)].holders++ == 0) {
    Uncache(id, /*used=*/true);
    held_bytes_ += bytes(id);
  }
  return {this, id};
}

Instant BlockPool::used_at(BlockId id) const {
  return holders(id) > 0 ? time_ : accounts_.used_at(id);
}

void BlockPool::CheckInvariants() const {
  int64_t free = capacity_bytes_ - resident_bytes_;
  for (const SizeClass& sizes : classes_) free += sizes.bytes * std::ssize(sizes.free_resident);
  int64_t cached = 0;
  int64_t held = 0;
  size_t keyed = 0;
  int64_t retained = 0;
  int64_t candidates = 0;
  for (uint32_t index = 0; index < blocks_.size(); ++index) {
    const BlockId id{index};
    if (holders(id) > 0) held += bytes(id);
    if (!accounts_.has_key(id)) continue;
    ++keyed;
    if (holders(id) == 0) cached += bytes(id);
    if (retained_until(id)) retained += bytes(id);
    if (holders(id) == 0 && !retained_until(id)) ++candidates;
  }
  KVKEEP_CHECK(retained == retained_bytes() && retained <= retention_limit_bytes_);
  KVKEEP_CHECK(candidates == candidates_);
  KVKEEP_CHECK(held == held_bytes_ && cached == cached_bytes_ && keyed == index_.size());
  KVKEEP_CHECK(free >= 0 && free + cached + held == capacity_bytes_);
}

void BlockPool::Release(BlockId id) {
  Block& block = blocks_[Index(id)];
  KVKEEP_CHECK(block.holders > 0);
  const bool keyed = accounts_.has_key(id);
  if (--block.holders == 0) {
    held_bytes_ -= bytes(id);
    if (!keyed) return Free(id);
    cached_bytes_ += bytes(id);
    accounts_.Cache(id, time_);
    if (!retained_until(id)) return Offer(id);
  }
  // A keyed block that stays held or retained is the parent of the chain released before it.
  if (keyed && !chain_.empty() && !chain_parent_) chain_parent_ = id;
}

void BlockPool::Uncache(BlockId id, bool used) {
  accounts_.Uncache(id);
  cached_bytes_ -= bytes(id);
  if (retained_until(id)) return;
  policy_->Remove(id, used);
  --candidates_;
}

// Makes a cached block a candidate for eviction.
void BlockPool::Offer(BlockId id) {
  const ChainRelease at_least_this_block(*this);
  chain_.push_back(id);
  chain_parent_.reset();
}

void BlockPool::EndChain() {
  if (chain_.empty()) return;
  policy_->Add(chain_, std::exchange(chain_parent_, std::nullopt));
  candidates_ += std::ssize(chain_);
  chain_.clear();
}

void BlockPool::EndLapsedRetention() {
  const ChainRelease chain(*this);
  std::optional<Instant> chain_until;  // What one call retained ends at one time.
  accounts_.ForEachLapsed(time_, retention_limit_bytes_, [&](BlockId id) {
    if (std::exchange(chain_until, retained_until(id)) != retained_until(id)) EndChain();
    accounts_.SetRetention(id, std::nullopt);
    if (holders(id) == 0) Offer(id);
  });
}

void BlockPool::Unpublish(BlockId id, RemovalCause cause) {
  if (listener_) listener_(id, cause);  // First, while the block still has its key and its bytes.
  if (IsEviction(cause)) ++evictions_;
  if (holders(id) == 0) {
    Uncache(id, /*used=*/false);
    Free(id);
  }
  index_.Remove(DigestHash()(key(id)), Index(id));
  if (key_watcher_) key_watcher_(key(id), /*present=*/false);
  accounts_.Close(id);
  SetRolling(id, false);
  classes_[place(id).size_class].keyed_bytes -= bytes(id);
  policy_->Unpublish(id, cause);
}

void BlockPool::SetRolling(BlockId id, bool is_rolling) {
  if (std::exchange(blocks_[Index(id)].is_rolling, is_rolling)) rolling_bytes_ -= bytes(id);
  if (is_rolling) rolling_bytes_ += bytes(id);
}

void BlockPool::Free(BlockId id) {
  memory_.Clear(place(id));
  classes_[place(id).size_class].free_resident.push_back(id);
}

// Takes the bytes from other classes' free blocks if the budget has none to spare.
void BlockPool::AddResidentSlot(int32_t size_class) {
  SizeClass& sizes = classes_[size_class];
  resident_bytes_ += sizes.bytes;
  for (SizeClass& other : classes_) {
    while (resident_bytes_ > capacity_bytes_ && !other.free_resident.empty()) {
      other.free_discarded.push_back(Pop(other.free_resident));
      memory_.Discard(place(other.free_discarded.back()));
      resident_bytes_ -= other.bytes;
    }
  }
  KVKEEP_CHECK(resident_bytes_ <= capacity_bytes_);

  if (sizes.free_discarded.empty()) {
    sizes.free_resident.push_back(static_cast<BlockId>(blocks_.size()));
    GrowTo(blocks_, blocks_.size()).place = {size_class, sizes.slots++};
  } else {
    sizes.free_resident.push_back(Pop(sizes.free_discarded));
  }
  memory_.Commit(place(sizes.free_resident.back()));
}

}  // namespace kvkeep
