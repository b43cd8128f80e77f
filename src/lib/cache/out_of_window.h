// The blocks that a sequence has let go of because it no longer sees them. They stay cached, but
// only a later prompt that parts from this one while they were in view can use them.
//
// So those in view at a resume point, where that is likely, are wanted, and the rest are spare. A
// long sequence reuses the memory of its own spare blocks rather than evict anything else.
#pragma once

#include <cstdint>
#include <vector>

#include "kvkeep/layout.h"
#include "lib/cache/block.h"
#include "lib/cache/block_pool.h"

namespace kvkeep {

// Queries at positions [begin, end) see a block.
struct BlockView {
  int32_t begin = 0;
  int32_t end = 0;
};

class OutOfWindowBlocks {
 public:
  OutOfWindowBlocks(const Layout& layout, const BlockPool& pool);

  void AddResumePoint(int32_t position);
  bool IsWanted(BlockView view) const;

  void Add(const BlockKey& key, int64_t bytes, BlockView view);

  // Evicts spare blocks until `bytes` are free, but leaves them half of the room that is neither
  // held nor wanted. The middle goes first: a prompt's start and end are the likeliest to be
  // shared.
  void MakeRoom(BlockPool& pool, int64_t bytes);

  // The sequence starts again.
  void ForgetBlocks();

 private:
  struct Spare {
    BlockKey key;
    int64_t bytes;
  };

  int32_t slack_tokens_;  // How far before a resume point a prompt may part.
  std::vector<int32_t> resume_points_;
  std::vector<Spare> spares_;  // Oldest first. The pool may have evicted some.
  int64_t spare_bytes_ = 0;
  int64_t wanted_bytes_ = 0;
};

}  // namespace kvkeep
