// Block memory with no bytes, which records what the pool asks of it.
#pragma once

#include <utility>
#include <vector>

#include "lib/cache/block_memory.h"

namespace kvkeep {

struct RecordingMemory final : BlockMemory {
  void Copy(BlockPlace from, BlockPlace to) override { copies.emplace_back(from, to); }
  void Clear(BlockPlace place) override { clears.push_back(place); }
  void Discard(BlockPlace place) override { discards.push_back(place); }

  std::vector<std::pair<BlockPlace, BlockPlace>> copies;
  std::vector<BlockPlace> clears;
  std::vector<BlockPlace> discards;
};

}  // namespace kvkeep
