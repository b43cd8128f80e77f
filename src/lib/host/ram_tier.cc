#include "lib/host/ram_tier.h"

#include <algorithm>
#include <utility>

namespace kvkeep {

Arena::Block RamTier::Allocate(int64_t bytes, Deadline deadline, bool holds_blocks) {
  const Arena::Block block = AwaitRoom(bytes, deadline, holds_blocks);
  return block && arena_.Commit(*block) ? block : nullptr;
}

Arena::Block RamTier::AwaitRoom(int64_t bytes, Deadline deadline, bool holds_blocks) {
  const WaitingLine::Place place(line_, holds_blocks ? Deadline::min() : deadline);
  for (;;) {
    place.AwaitTurn();
    const int64_t releases = arena_.releases();
    if (Arena::Block block = arena_.Allocate(bytes)) return block;
    if (!EvictRun(bytes) && !arena_.AwaitRelease(releases, deadline)) return nullptr;
  }
}

bool RamTier::Put(Block block, int64_t quota_bytes) {
  const int64_t bytes = std::ssize(block->payload);
  if (bytes > capacity_bytes_ || (quota_bytes > 0 && bytes > quota_bytes)) return false;
  const BlockName name = block->name;
  const std::scoped_lock lock(mutex_);
  if (FindVisible(name, Cutoff(), Recency::kRenew) != nullptr) return true;
  if (const auto expired = entries_.find(name.id); expired != entries_.end()) Drop(expired->second);
  while (quota_bytes > 0) {
    const auto owned = owners_.find(name.owner);
    if (owned == owners_.end() || owned->second.bytes + bytes <= quota_bytes) break;
    Evict(*owned->second.order.back());
  }
  while (bytes_ + bytes > capacity_bytes_) Evict(Victim());

  Entry& entry = entries_[name.id];
  entry.owned = &owners_[name.owner];
  entry.key_id = policy_.Hold(CacheTier::kRam, DigestHash()(name.id));
  GrowTo(by_key_id_, entry.key_id) = &entry;
  policy_.AddCandidates(CacheTier::kRam, {&entry.key_id, 1});
  entry.in_owner = entry.owned->order.insert(entry.owned->order.begin(), &entry);
  by_offset_.emplace(arena_.OffsetOf(*block), &entry);
  if (ttl_.count() > 0) by_age_.emplace(block->used_at, &entry);
  entry.block = std::move(block);
  entry.owned->bytes += bytes;
  bytes_ += bytes;
  written_bytes_ += bytes;
  return true;
}

std::vector<bool> RamTier::Contains(std::span<const BlockName> names, Recency recency) {
  std::vector<bool> present(names.size());
  const WallTime cutoff = Cutoff();
  const std::scoped_lock lock(mutex_);
  for (size_t i = names.size(); i-- > 0;) {
    present[i] = FindVisible(names[i], cutoff, recency) != nullptr;
  }
  return present;
}

std::vector<RamTier::Block> RamTier::Find(std::span<const BlockName> names) {
  std::vector<Block> blocks(names.size());
  const WallTime cutoff = Cutoff();
  const std::scoped_lock lock(mutex_);
  for (size_t i = names.size(); i-- > 0;) {
    if (const Entry* entry = FindVisible(names[i], cutoff, Recency::kRenew))
      blocks[i] = entry->block;
  }
  return blocks;
}

void RamTier::MarkDeclined(const BlockName& name, int64_t quota_bytes) {
  const std::scoped_lock lock(mutex_);
  Entry* entry = FindVisible(name, WallTime::min(), Recency::kKeep);
  if (entry != nullptr) entry->declined_quota_bytes = quota_bytes;
}

std::optional<RamTier::Declined> RamTier::TakeDeclined(const BlockName& name) {
  const std::scoped_lock lock(mutex_);
  Entry* entry = FindVisible(name, Cutoff(), Recency::kKeep);
  if (entry == nullptr) return std::nullopt;
  const std::optional<int64_t> quota_bytes = std::exchange(entry->declined_quota_bytes, {});
  return quota_bytes ? std::optional(Declined{entry->block, *quota_bytes}) : std::nullopt;
}

void RamTier::Remove(const BlockName& name) {
  const std::scoped_lock lock(mutex_);
  if (const Entry* entry = FindVisible(name, WallTime::min(), Recency::kKeep)) Drop(*entry);
}

// The lock is taken for each block, so that other owners' calls go on meanwhile.
void RamTier::RemoveOwner(const OwnerTag& owner) {
  for (;;) {
    const std::scoped_lock lock(mutex_);
    const auto owned = owners_.find(owner);
    if (owned == owners_.end()) return;
    Drop(*owned->second.order.back());
  }
}

void RamTier::Expire() {
  const WallTime cutoff = Cutoff();
  const std::scoped_lock lock(mutex_);
  while (!by_age_.empty() && by_age_.begin()->first < cutoff) Drop(*by_age_.begin()->second);
}

void RamTier::AddStats(TierStats& stats) const {
  const std::scoped_lock lock(mutex_);
  stats.name = "ram";
  stats.capacity_bytes = capacity_bytes_;
  stats.stored_bytes = bytes_;
  stats.written_bytes = written_bytes_;
  stats.evicted_blocks = evicted_blocks_;
}

RamTier::Entry* RamTier::FindVisible(const BlockName& name, WallTime cutoff, Recency recency) {
  const auto found = entries_.find(name.id);
  if (found == entries_.end()) return nullptr;
  Entry& entry = found->second;
  if (entry.block->name.owner != name.owner || entry.block->used_at < cutoff) return nullptr;
  if (recency == Recency::kRenew) {
    entry.owned->order.splice(entry.owned->order.begin(), entry.owned->order, entry.in_owner);
  }
  return &entry;
}

WallTime RamTier::Cutoff() const { return ttl_.count() > 0 ? WallNow() - ttl_ : WallTime::min(); }

RamTier::Entry& RamTier::Victim() { return *by_key_id_[policy_.Victim(CacheTier::kRam)]; }

// Whoever is still reading the block keeps its bytes until they are done.
void RamTier::Drop(const Entry& entry) {
  const Block block = entry.block;
  policy_.RemoveCandidate(CacheTier::kRam, entry.key_id);
  policy_.Release(CacheTier::kRam, entry.key_id);
  entry.owned->order.erase(entry.in_owner);
  entry.owned->bytes -= std::ssize(block->payload);
  if (entry.owned->order.empty()) owners_.erase(block->name.owner);
  by_offset_.erase(arena_.OffsetOf(*block));
  by_age_.erase({block->used_at, &entry});
  bytes_ -= std::ssize(block->payload);
  entries_.erase(block->name.id);
}

void RamTier::Evict(const Entry& entry) {
  Drop(entry);
  ++evicted_blocks_;
}

// The policy's victim and its neighbours, or the next run that can be had. By the policy alone,
// room for a large block among small ones would take nearly all of them. False if it evicts
// nothing.
bool RamTier::EvictRun(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  // A crowd of blocks in transit may take up to half of the tier. After that, they take turns.
  if (entries_.empty() || (bytes_ <= capacity_bytes_ / 2 && arena_.free_bytes() < bytes))
    return false;
  const int64_t last = arena_.size_bytes() - bytes;
  const int64_t victim = std::min(arena_.OffsetOf(*Victim().block), last);
  std::optional<int64_t> begin = FindIdleRun(victim, last, bytes);
  if (!begin) begin = FindIdleRun(0, victim, bytes);
  if (!begin) return false;
  const int64_t bytes_before = bytes_;
  for (auto after = by_offset_.lower_bound(*begin + bytes); after != by_offset_.begin();) {
    const auto [offset, entry] = *std::prev(after);
    if (offset + std::ssize(entry->block->payload) <= *begin) break;
    Evict(*entry);
  }
  return bytes_ < bytes_before;
}

// The first run of `bytes` that begins in [from, to], and has no block that is in transit. Evicting
// around such a block would make no room.
std::optional<int64_t> RamTier::FindIdleRun(int64_t from, int64_t to, int64_t bytes) const {
  for (int64_t begin = from; begin >= 0 && begin <= to;) {
    const int64_t idle = IdleSince(begin, begin + bytes);
    if (idle == begin) return begin;
    begin = idle;
  }
  return std::nullopt;
}

// The least offset, down to `begin`, from which all up to `end` is free or held by this tier alone.
int64_t RamTier::IdleSince(int64_t begin, int64_t end) const {
  while (end > begin) {
    const auto after = by_offset_.lower_bound(end);
    if (after != by_offset_.begin()) {
      const auto [offset, entry] = *std::prev(after);
      if (offset + std::ssize(entry->block->payload) >= end) {
        if (entry->block.use_count() > 1) return end;
        end = offset;
        continue;
      }
    }
    const std::optional<int64_t> free = arena_.FreeRunAt(end - 1);
    if (!free) return end;
    end = *free;
  }
  return begin;
}

}  // namespace kvkeep
