// What the pool, which deals only in ids, asks of the memory behind its blocks. The calls come
// between steps, and whatever next uses a block must see their effect.
#pragma once

#include "lib/cache/block.h"

namespace kvkeep {

class BlockMemory {
 public:
  virtual ~BlockMemory() = default;

  // Both places are of one size class.
  virtual void Copy(BlockPlace from, BlockPlace to) = 0;

  // The block is now free. Zeroing it leaves nothing of its owner's data to outlive an erasure, or
  // to be stored in the unfilled part of somebody else's block.
  virtual void Clear(BlockPlace place) = 0;

  // The slot, which is new or was discarded, now has a share of the budget.
  virtual void Commit(BlockPlace /*place*/) {}

  // The slot is free, and its share of the budget is going to another size class.
  virtual void Discard(BlockPlace place) = 0;
};

// For a pool whose blocks have no bytes behind them.
class NoBlockMemory final : public BlockMemory {
 public:
  void Copy(BlockPlace /*from*/, BlockPlace /*to*/) override {}
  void Clear(BlockPlace /*place*/) override {}
  void Discard(BlockPlace /*place*/) override {}
};

}  // namespace kvkeep
