#include "lib/cache/drop_memo.h"

#include <utility>

#include "lib/base/check.h"

namespace kvkeep {

std::span<const int32_t> DropMemo::Find(const Digest& key) {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) return {};
  by_use_.splice(by_use_.end(), by_use_, entry->second);
  return entry->second->blocks;
}

void DropMemo::Add(const Digest& key, uint32_t owner_id, std::vector<int32_t> blocks) {
  if (entries_.size() == max_entries_) {
    entries_.erase(by_use_.front().key);
    by_use_.pop_front();
  }
  blocks.shrink_to_fit();
  const auto entry = by_use_.insert(by_use_.end(), {key, owner_id, std::move(blocks)});
  const bool inserted = entries_.emplace(key, entry).second;
  KVKEEP_CHECK(inserted);
}

void DropMemo::ForgetOwner(uint32_t owner_id) {
  std::erase_if(entries_, [&](const auto& entry) { return entry.second->owner_id == owner_id; });
  by_use_.remove_if([&](const Entry& entry) { return entry.owner_id == owner_id; });
}

void DropMemo::ForgetAll() {
  entries_.clear();
  by_use_.clear();
}

}  // namespace kvkeep
