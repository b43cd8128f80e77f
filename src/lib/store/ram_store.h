// Host memory for what the pool evicts. A block is here or in the pool, never both, so their
// capacities add. It is a second pool whose blocks nobody computes with, and its copies are as
// quick as a hand-over to another thread, so it runs on the engine's. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvkeep/result.h"
#include "lib/cache/block_pool.h"
#include "lib/store/pages.h"

namespace kvkeep {

class RamStore {
 public:
  static Result<std::unique_ptr<RamStore>> Create(const std::vector<int64_t>& size_class_bytes,
                                                  int64_t capacity_bytes);

  RamStore(const std::vector<int64_t>& size_class_bytes, int64_t capacity_bytes, PageArena arena);

  // For lookups, leases that keep a block until it is taken, erasure, expiry and statistics.
  BlockPool& pool() { return pool_; }
  const Pages& pages() const { return pages_; }

  // Copies a block that `from` is about to evict, if it fits. Its retention comes with it.
  void Put(const BlockPool& from, BlockId id, std::span<const std::byte> page);

  // Moves the block out into `page`. False if it was damaged.
  bool Take(BlockLease lease, std::span<std::byte> page);

  // As BlockPool::Trim.
  void Trim(Instant now, Instant cutoff);

  int64_t written_bytes() const { return written_bytes_; }

 private:
  Pages pages_;
  BlockPool pool_;
  std::vector<uint64_t> checksums_;  // [block id]
  int64_t written_bytes_ = 0;
};

}  // namespace kvkeep
