#include "lib/store/ram_store.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

namespace kvkeep {

Result<std::unique_ptr<RamStore>> RamStore::Create(const std::vector<int64_t>& size_class_bytes,
                                                   int64_t capacity_bytes) {
  return PageArena::Create(size_class_bytes, capacity_bytes).map([&](PageArena arena) {
    return std::make_unique<RamStore>(size_class_bytes, capacity_bytes, std::move(arena));
  });
}

RamStore::RamStore(const std::vector<int64_t>& size_class_bytes, int64_t capacity_bytes,
                   PageArena arena)
    : pages_(std::move(arena)), pool_(size_class_bytes, capacity_bytes, pages_) {}

void RamStore::Put(const BlockPool& from, BlockId id, std::span<const std::byte> page) {
  pool_.set_time(from.used_at(id));
  if (const std::optional<BlockId> present = pool_.Find(from.key(id))) {
    // Releasing it again marks it as used.
    pool_.Acquire(*present).Reset();
    return;
  }
  if (from.bytes(id) > pool_.available_bytes()) return;
  BlockLease lease = pages_.AllocateUncleared(pool_, from.place(id).size_class);
  std::ranges::copy(page, pages_.At(pool_.place(lease.id())).begin());
  // As in every tier, damage to a block must be a miss.
  checksums_.resize(std::max<size_t>(checksums_.size(), Index(lease.id()) + 1));
  checksums_[Index(lease.id())] = XXH3_64bits(page.data(), page.size());
  pool_.Publish(lease, from.key(id), from.owner(id));
  if (const std::optional<Instant> until = from.retained_until(id)) {
    pool_.Retain(std::array{lease.id()}, *until);
  }
  written_bytes_ += from.bytes(id);
}

void RamStore::Trim(Instant now, Instant cutoff) {
  pool_.set_time(now);
  pool_.Trim(cutoff);
}

bool RamStore::Take(BlockLease lease, std::span<std::byte> page) {
  std::ranges::copy(pages_.At(pool_.place(lease.id())), page.begin());
  pool_.Drop(lease.id());
  return XXH3_64bits(page.data(), page.size()) == checksums_[Index(lease.id())];
}

}  // namespace kvkeep
