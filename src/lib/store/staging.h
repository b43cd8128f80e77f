// Copies of blocks that wait to be written, within a bound on their bytes. The pool may reuse a
// page as soon as it is staged, and a staged block can still be read. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "lib/cache/block.h"
#include "lib/store/owner.h"

namespace kvkeep {

struct StagedBlock {
  std::shared_ptr<const Owner> owner;
  BlockKey key;
  WallTime used_at;
  std::vector<std::byte> bytes;
};

class Staging {
 public:
  using Batch = std::vector<std::shared_ptr<const StagedBlock>>;

  explicit Staging(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  // Only one thread adds, so what this says holds until it does. One block always fits.
  bool HasRoom(size_t bytes) const;
  void Add(std::shared_ptr<const Owner> owner, const BlockKey& key, WallTime used_at,
           std::span<const std::byte> page);

  std::shared_ptr<const StagedBlock> Find(const BlockKey& key) const;
  int64_t size() const;

  // The oldest blocks, all of one owner. They stay staged until Pop.
  Batch Front(size_t max_bytes) const;
  void Pop(size_t count);

 private:
  std::vector<std::byte> TakeBuffer(size_t size);
  void Recycle(std::vector<std::byte> buffer);

  const int64_t capacity_bytes_;
  // Wiped buffers of written blocks, since a new one costs more to fault in than to fill. They come
  // before the blocks, whose deleters put them here.
  std::mutex spare_mutex_;
  std::vector<std::vector<std::byte>> spare_;
  mutable std::mutex mutex_;
  std::deque<std::shared_ptr<const StagedBlock>> queue_;
  std::unordered_map<BlockKey, std::shared_ptr<const StagedBlock>, DigestHash> by_key_;
  int64_t bytes_ = 0;
};

}  // namespace kvkeep
