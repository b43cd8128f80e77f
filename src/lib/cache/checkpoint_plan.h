// Where one sequence takes checkpoints on its way through its prompt. Each costs a whole state, so
// they go only where a later prompt is likely to part from this one. Positions are ends of blocks.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "kvkeep/layout.h"
#include "lib/cache/block.h"
#include "lib/cache/checkpoint.h"

namespace kvkeep {

// The prompts that have yet to be computed, running or queued, as a count for each of their blocks.
// The first of them to get to where they part takes a checkpoint there, for the others.
class PendingPrompts {
 public:
  // Counts one prompt for as long as it lives.
  class Entry {
   public:
    Entry(PendingPrompts& prompts, std::span<const Digest> chain_keys);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();

    int32_t num_blocks() const { return static_cast<int32_t>(blocks_.size()); }

    // The shortest prefix, of more than `blocks`, after which another prompt parts from this one.
    std::optional<int32_t> NextParting(int32_t blocks) const;

   private:
    PendingPrompts& prompts_;
    std::vector<uint64_t> blocks_;
  };

  // How many of them have this block.
  int32_t CountOf(const Digest& chain_key) const;

 private:
  // By the start of a key. Keys depend on a secret, so nobody can make two of these equal.
  std::unordered_map<uint64_t, int32_t> counts_;
};

class CheckpointPlan {
 public:
  struct Point {
    int32_t position = 0;
    CheckpointKind kind = CheckpointKind::kSparse;
  };

  CheckpointPlan() = default;  // Has no points, and takes none.
  CheckpointPlan(const Layout& layout, CheckpointRule rule, int32_t prompt_tokens);

  // At the last end of a block that is not after `position`.
  void Add(int32_t position, CheckpointKind kind);

  // Those that were added, which leaves out the sparse ones.
  const std::map<int32_t, CheckpointKind>& points() const { return points_; }

  // `last_checkpoint` is where the sequence took or resumed from its latest, or 0. `pending` is its
  // prompt's entry, or null.
  std::optional<Point> NextAfter(int32_t position, int32_t last_checkpoint,
                                 const PendingPrompts::Entry* pending) const;

 private:
  CheckpointRule rule_ = CheckpointRule::kDefault;
  int32_t block_tokens_ = 0;
  int32_t prompt_tokens_ = 0;
  int32_t sparse_tokens_ = 0;  // Between sparse checkpoints. 0 is none.
  std::map<int32_t, CheckpointKind> points_;
};

}  // namespace kvkeep
