#include "cache/block_pool.h"

#include "base/check.h"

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
  while (free_bytes() < sizes.bytes) Unpublish(policy_->Victim(), /*evicted=*/true);
  if (sizes.free_resident.empty()) AddResidentSlot(size_class);

  const BlockId id = Pop(sizes.free_resident);
  blocks_[Index(id)].holders = 1;
  held_bytes_ += sizes.bytes;
  return {this, id};
}

void BlockPool::Publish(BlockLease& lease, const BlockKey& key, const CacheOwner& owner) {
  KVKEEP_CHECK(lease);
  const auto [entry, inserted] = index_.try_emplace(key, lease.id());
  if (!inserted) {
    lease = Acquire(entry->second);
    return;
  }
  Block& block = blocks_[Index(lease.id())];
  KVKEEP_CHECK(block.account == nullptr);
  block.key = key;
  block.account = &accounts_[owner.id];
  block.account->owner = owner;
}

void BlockPool::MakeWritable(BlockLease& lease) {
  KVKEEP_CHECK(lease);
  const BlockId id = lease.id();
  if (holders(id) == 1) {
    Drop(id);
    return;
  }
  BlockLease copy = Allocate(place(id).size_class);
  memory_.Copy(place(id), place(copy.id()));
  lease = std::move(copy);
}

void BlockPool::Drop(BlockId id) {
  if (blocks_[Index(id)].account != nullptr) Unpublish(id, /*evicted=*/false);
}

void BlockPool::DropOwner(uint32_t owner_id) {
  const auto account = accounts_.find(owner_id);
  if (account == accounts_.end()) return;
  for (uint32_t index = 0; index < blocks_.size(); ++index) {
    if (blocks_[index].account == &account->second) Drop(BlockId{index});
  }
  accounts_.erase(account);
}

void BlockPool::DropAll() {
  for (uint32_t index = 0; index < blocks_.size(); ++index) Drop(BlockId{index});
  accounts_.clear();
}

void BlockPool::Trim(Instant cutoff) {
  for (auto& [owner_id, account] : accounts_) {
    const int64_t quota_bytes = account.owner.quota_bytes;
    while (!account.cached.empty()) {
      const auto [used_at, id] = *account.cached.begin();
      const bool expired = used_at < cutoff;
      if (!expired && (quota_bytes == 0 || account.cached_bytes <= quota_bytes)) break;
      Unpublish(id, /*evicted=*/!expired);
    }
  }
}

void BlockPool::EvictIfCached(BlockId id) {
  if (holders(id) == 0) Unpublish(id, /*evicted=*/true);
}

std::optional<BlockId> BlockPool::Find(const BlockKey& key) const {
  const auto entry = index_.find(key);
  return entry == index_.end() ? std::nullopt : std::optional(entry->second);
}

BlockLease BlockPool::Acquire(BlockId id) {
  if (blocks_[Index(id)].holders++ == 0) {
    Uncache(id);
    held_bytes_ += bytes(id);
  }
  return {this, id};
}

Instant BlockPool::used_at(BlockId id) const {
  return holders(id) > 0 ? time_ : blocks_[Index(id)].age->first;
}

void BlockPool::CheckInvariants() const {
  int64_t free = capacity_bytes_ - resident_bytes_;
  for (const SizeClass& sizes : classes_) free += sizes.bytes * std::ssize(sizes.free_resident);
  int64_t cached = 0;
  int64_t held = 0;
  size_t keyed = 0;
  for (const Block& block : blocks_) {
    if (block.account != nullptr) ++keyed;
    if (block.account != nullptr || block.holders > 0) {
      (block.holders > 0 ? held : cached) += classes_[block.place.size_class].bytes;
    }
  }
  KVKEEP_CHECK(held == held_bytes_ && cached == cached_bytes_ && keyed == index_.size());
  KVKEEP_CHECK(free >= 0 && free + cached + held == capacity_bytes_);
}

void BlockPool::Release(BlockId id) {
  Block& block = blocks_[Index(id)];
  KVKEEP_CHECK(block.holders > 0);
  if (--block.holders > 0) return;
  held_bytes_ -= bytes(id);
  if (block.account == nullptr) {
    Free(id);
    return;
  }
  cached_bytes_ += bytes(id);
  block.account->cached_bytes += bytes(id);
  block.age = block.account->cached.emplace_hint(block.account->cached.end(), time_, id);
  policy_->Add(id);
}

void BlockPool::Uncache(BlockId id) {
  Block& block = blocks_[Index(id)];
  KVKEEP_CHECK(block.account != nullptr);
  policy_->Remove(id);
  block.account->cached.erase(block.age);
  block.account->cached_bytes -= bytes(id);
  cached_bytes_ -= bytes(id);
}

void BlockPool::Unpublish(BlockId id, bool evicted) {
  if (listener_) listener_(id, evicted);
  if (evicted) ++evictions_;
  Block& block = blocks_[Index(id)];
  if (block.holders == 0) {
    Uncache(id);
    Free(id);
  }
  index_.erase(block.key);
  block.account = nullptr;
}

void BlockPool::Free(BlockId id) {
  memory_.Clear(place(id));
  classes_[place(id).size_class].free_resident.push_back(id);
}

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
    blocks_.push_back({.place = {size_class, sizes.slots++}});
  } else {
    sizes.free_resident.push_back(Pop(sizes.free_discarded));
  }
  memory_.Commit(place(sizes.free_resident.back()));
}

}  // namespace kvkeep
