// When a sequence under a ContextBound drops blocks, and how many. An immutable value.
//
// Drops happen at fixed positions that depend on the bound and the block size alone. A drop "at" a
// position hides blocks from that position's query and all later ones, so no step may cross one.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

#include "kvkeep/context_bound.h"
#include "kvkeep/layout.h"
#include "lib/base/digest.h"

namespace kvkeep {

inline constexpr int32_t kNever = std::numeric_limits<int32_t>::max();  // As a position.

class DropSchedule {
 public:
  // Drops nothing.
  DropSchedule() = default;

  // `bound` is valid. `rating_id` names the rule by which a budget chooses.
  DropSchedule(const ContextBound& bound, int32_t block_tokens, std::string_view rating_id);

  bool drops() const { return drop_blocks_ > 0; }
  // Whether any kept block is neither a sink nor in the window, and so has to be chosen.
  bool chooses() const { return kept_blocks_ > sink_blocks_ + window_blocks_; }

  int32_t block_tokens() const { return block_tokens_; }
  int32_t sink_blocks() const { return sink_blocks_; }
  int32_t window_blocks() const { return window_blocks_; }
  int32_t drop_blocks() const { return drop_blocks_; }  // That each drop takes.

  // Of drops, which are numbered from 0. The first comes when the sequence holds the most that it
  // ever will.
  int32_t PositionOf(int32_t drop) const;

  // Those at positions up to and including `position`.
  int32_t DropsBy(int32_t position) const;
  int32_t DroppedTokensBy(int32_t position) const;
  int32_t NextDropAfter(int32_t position) const { return PositionOf(DropsBy(position)); }

  // Layout::PeakBytes, for a sequence that keeps to this schedule.
  int64_t PeakBytes(const Layout& layout, int32_t tokens, int32_t step_tokens) const;

  // Names what `chain_key` names, together with this schedule.
  Digest Mark(const Digest& chain_key) const;

 private:
  int32_t block_tokens_ = 1;
  int32_t sink_blocks_ = 0;
  int32_t window_blocks_ = 0;
  int32_t kept_blocks_ = 0;  // Just after a drop.
  int32_t drop_blocks_ = 0;
  Digest key_{};
};

}  // namespace kvkeep
