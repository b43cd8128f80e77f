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
#include "lib/cache/checkpoint_plan.h"
#include "lib/cache/drop_schedule.h"

namespace kvkeep {

// Each group has a class. Where first blocks are larger than others, each group of attention layers
// has a second for those.
inline bool HasLargerFirstBlocks(const Layout& layout) {
  return layout.FirstRowBytes() > layout.RowBytes();
}

inline int32_t SizeClassOf(const Layout& layout, int32_t group, int32_t index) {
  const bool is_first = index == 0 && group < std::ssize(layout.groups());
  return is_first && HasLargerFirstBlocks(layout) ? layout.num_groups() + group : group;
}

inline std::vector<int64_t> SizeClassBytes(const Layout& layout) {
  std::vector<int64_t> bytes;
  bytes.reserve(layout.num_groups() + layout.groups().size());
  for (int32_t group = 0; group < layout.num_groups(); ++group) {
    bytes.push_back(layout.BlockBytes(group, 1));
  }
  if (!HasLargerFirstBlocks(layout)) return bytes;
  for (const LayerGroup& group : layout.groups()) bytes.push_back(group.first_block_bytes);
  return bytes;
}

// For a layout with recurrent state.
struct StateOptions {
  CheckpointRule checkpoint_rule = CheckpointRule::kDefault;
  // Whether a reserved step may be given up after it has run. It then never updates a state in
  // place, so each sequence holds two.
  bool steps_can_abort = false;
};

// Entry i holds positions [i, i + 1) * block_tokens. An empty lease is a hole: the group's span no
// longer sees the block, or it was dropped.
using BlockTable = std::vector<BlockLease>;

class KvCache {
 public:
  // Executor::RateBlocks, for a sequence's tables.
  using Rater = std::function<std::vector<float>(std::span<const BlockTable>)>;

  KvCache(Layout layout, int64_t capacity_bytes, BlockMemory& memory,
          std::unique_ptr<EvictionPolicy> policy = MakeLruPolicy(), StateOptions options = {})
      : layout_(std::move(layout)),
        options_(options),
        pool_(SizeClassBytes(layout_), capacity_bytes, memory, std::move(policy)) {}

  const Layout& layout() const { return layout_; }
  BlockPool& pool() { return pool_; }
  const BlockPool& pool() const { return pool_; }

  const StateOptions& options() const { return options_; }
  PendingPrompts& pending_prompts() { return pending_prompts_; }

  // The pool's bytes, cached or held, that are checkpoints.
  int64_t CheckpointBytes() const {
    int64_t bytes = 0;
    for (auto group = static_cast<int32_t>(layout_.groups().size()); group < layout_.num_groups();
         ++group) {
      bytes += pool_.keyed_bytes(group);
    }
    return bytes;
  }

  // Only budgets need these.
  const Rater& rater() const { return rater_; }
  void set_rater(Rater rater) { rater_ = std::move(rater); }
  DropMemo& drop_memo() { return drop_memo_; }

 private:
  Layout layout_;
  StateOptions options_;
  BlockPool pool_;
  PendingPrompts pending_prompts_;
  Rater rater_;
  DropMemo drop_memo_;
};

}  // namespace kvkeep
