#include "lib/events/stored_runs.h"

namespace kvkeep {

void StoredRuns::Add(MediaSet media, uint64_t hash, std::optional<uint64_t> parent_hash,
                     std::span<const Token> tokens) {
  for (const KvMedium medium : kKvMedia) {
    if ((media & BitOf(medium)) == 0) continue;
    auto& ends = ends_[static_cast<size_t>(medium)];
    size_t index = events_.size();
    if (const auto end = parent_hash ? ends.find(*parent_hash) : ends.end(); end != ends.end()) {
      index = end->second;
      ends.erase(end);
    } else {
      events_.push_back({.medium = medium, .parent_hash = parent_hash});
    }
    ends[hash] = index;
    events_[index].block_hashes.push_back(hash);
    events_[index].tokens.insert(events_[index].tokens.end(), tokens.begin(), tokens.end());
  }
}

}  // namespace kvkeep
