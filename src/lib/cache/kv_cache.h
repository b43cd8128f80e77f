// One model's cache: a pool with a size class for each kind of block. Sequences draw on it, and
// must not outlive it. Not thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kvkeep/layout.h"
#include "lib/cache/block_memory.h"
#include "lib/cache/block_pool.h"
#include "lib/cache/drop_schedule.h"

namespace kvkeep {

// Each group has a class. Where first blocks are larger than others, each has a second for those.
inline bool HasLargerFirstBlocks(const Layout& layout) {
  return layout.PeakBytes(1, 1) > layout.RowBytes();
}

inline int32_t SizeClassOf(const Layout& layout, int32_t group, int32_t index) {
  const auto groups = static_cast<int32_t>(layout.groups().size());
  return index == 0 && HasLargerFirstBlocks(layout) ? groups + group : group;
}

inline std::vector<int64_t> SizeClassBytes(const Layout& layout) {
  std::vector<int64_t> bytes;
  bytes.reserve(2 * layout.groups().size());
  for (const LayerGroup& group : layout.groups()) bytes.push_back(group.block_bytes);
  if (!HasLargerFirstBlocks(layout)) return bytes;
  for (const LayerGroup& group : layout.groups()) bytes.push_back(group.first_block_bytes);
  return bytes;
}

// Entry i holds positions [i, i + 1) * block_tokens. An empty lease is a hole: the group's span no
// longer sees the block, or it was dropped.
using BlockTable = std::vector<BlockLease>;

class KvCache {
 public:
  // Executor::RateBlocks, for a sequence's tables.
  using Rater = std::function<std::vector<float>(std::span<const BlockTable>)>;

  KvCache(Layout layout, int64_t capacity_bytes, BlockMemory& memory,
          std::unique_ptr<EvictionPolicy> policy = MakeLearnedPolicy())
      : layout_(std::move(layout)),
        pool_(SizeClassBytes(layout_), capacity_bytes, memory, std::move(policy)) {}

  const Layout& layout() const { return layout_; }
  BlockPool& pool() { return pool_; }
  const BlockPool& pool() const { return pool_; }

  // Only budgets need these.
  const Rater& rater() const { return rater_; }
  void set_rater(Rater rater) { rater_ = std::move(rater); }
  DropMemo& drop_memo() { return drop_memo_; }

 private:
  Layout layout_;
  BlockPool pool_;
  Rater rater_;
  DropMemo drop_memo_;
};

}  // namespace kvkeep
