#include "lib/cache/score_memo.h"

#include <iterator>

namespace kvkeep {

// With the nodes of the list and the map, and the allocator's headers.
int64_t ScoreMemo::Entry::bytes() const {
  return 192 + static_cast<int64_t>(scores.size() * sizeof(float));
}

std::span<const float> ScoreMemo::Use(const Digest& key, Instant now) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return {};
  found->second->used_at = now;
  order_.splice(order_.end(), order_, found->second);
  return found->second->scores;
}

void ScoreMemo::Add(const Digest& key, uint32_t owner_id, std::span<const float> scores,
                    Instant now) {
  if (!Use(key, now).empty()) return;
  order_.push_back({key, owner_id, now, {scores.begin(), scores.end()}});
  entries_[key] = std::prev(order_.end());
  bytes_ += order_.back().bytes();
  while (bytes_ > capacity_bytes_) Remove(order_.begin());
}

void ScoreMemo::ForgetUnusedSince(Instant cutoff) {
  while (!order_.empty() && order_.front().used_at < cutoff) Remove(order_.begin());
}

void ScoreMemo::ForgetOwner(uint32_t owner_id) {
  for (auto entry = order_.begin(); entry != order_.end();) {
    entry = entry->owner_id == owner_id ? Remove(entry) : std::next(entry);
  }
}

ScoreMemo::Order::iterator ScoreMemo::Remove(Order::iterator entry) {
  bytes_ -= entry->bytes();
  entries_.erase(entry->key);
  return order_.erase(entry);
}

}  // namespace kvkeep
