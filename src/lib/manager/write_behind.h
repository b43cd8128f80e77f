// The pool's blocks that one tier still lacks, in the order in which they will be written. It holds
// no leases, so a slow tier never keeps memory from a request. For the engine's thread.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <unordered_map>

#include "lib/base/instant.h"
#include "lib/cache/block_pool.h"
#include "lib/store/pages.h"
#include "lib/store/tier_writer.h"

namespace kvkeep {

class WriteBehind {
 public:
  // A rate of 0 is no limit. Up to one second's worth may be written at once.
  WriteBehind(TierWriter& writer, const BlockPool& pool, const Pages& pages,
              int64_t bytes_per_second);

  // The block has a key.
  void Add(BlockId id, std::shared_ptr<const Owner> owner);

  // The block is about to lose its key. An evicted one jumps the queue, as this is its last chance.
  void Remove(BlockId id, bool evicted);

  // Hands the writer as much as it and the rate allow. Returns whether that was anything.
  bool Pump(Instant now);

  void LiftRateLimit() { bytes_per_second_ = 0; }

  int64_t size() const { return std::ssize(queue_); }
  int64_t lost_blocks() const { return lost_blocks_; }

 private:
  struct Entry {
    BlockId id;
    std::shared_ptr<const Owner> owner;
  };

  bool HasRoomFor(const Entry& entry) const;
  void Write(const Entry& entry, std::span<const std::byte> page);
  bool WriteSome();  // From the front of the queue. Returns whether there were any.

  TierWriter& writer_;
  const BlockPool& pool_;
  const Pages& pages_;
  double bytes_per_second_;
  double allowance_bytes_;  // A block may overdraw it, so that any rate lets blocks through.
  Instant pumped_at_;
  std::list<Entry> queue_;
  std::unordered_map<BlockId, std::list<Entry>::iterator> entries_;
  int64_t lost_blocks_ = 0;
};

}  // namespace kvkeep
