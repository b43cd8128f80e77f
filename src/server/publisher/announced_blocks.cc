#include "server/publisher/announced_blocks.h"

#include <algorithm>
#include <utility>

namespace kvkeep {

void AnnouncedBlocks::Apply(const KvEvent& event) {
  if (event.kind == KvEvent::Kind::kRemoved) {
    for (const uint64_t hash : event.block_hashes) {
      MediaSet& media = blocks_.at(hash).media;
      media &= ~BitOf(event.medium);
      if (media == 0) blocks_.erase(hash);
    }
    return;
  }
  const int64_t block_tokens = std::ssize(event.tokens) / std::ssize(event.block_hashes);
  std::optional<uint64_t> parent_hash = event.parent_hash;
  int32_t depth = parent_hash ? blocks_.at(*parent_hash).depth : 0;
  auto tokens = event.tokens.begin();
  for (const uint64_t hash : event.block_hashes) {
    Block& block = blocks_[hash];
    block.parent_hash = std::exchange(parent_hash, hash);
    block.tokens.assign(tokens, tokens + block_tokens);
    block.depth = ++depth;
    block.media |= BitOf(event.medium);
    tokens += block_tokens;
  }
}

std::vector<KvEvent> AnnouncedBlocks::Snapshot() const {
  std::vector<std::pair<int32_t, uint64_t>> order;
  order.reserve(blocks_.size());
  for (const auto& [hash, block] : blocks_) order.emplace_back(block.depth, hash);
  std::ranges::sort(order);
  std::vector<KvEvent> events;
  StoredRuns runs(events);
  for (const auto& [depth, hash] : order) {
    const Block& block = blocks_.at(hash);
    runs.Add(block.media, hash, block.parent_hash, block.tokens);
  }
  return events;
}

}  // namespace kvkeep
