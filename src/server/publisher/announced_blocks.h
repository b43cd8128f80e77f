// What a subscriber that has had every event now holds. It is kept apart from the engine's own
// tree, so that a snapshot of it takes none of the engine's time. Not thread-safe.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "lib/events/stored_runs.h"

namespace kvkeep {

class AnnouncedBlocks {
 public:
  void Apply(const KvEvent& event);

  // Events that store them all.
  std::vector<KvEvent> Snapshot() const;

  int64_t size() const { return std::ssize(blocks_); }

 private:
  struct Block {
    std::optional<uint64_t> parent_hash;
    std::vector<Token> tokens;
    int32_t depth = 0;
    MediaSet media = 0;
  };

  std::unordered_map<uint64_t, Block> blocks_;
};

}  // namespace kvkeep
