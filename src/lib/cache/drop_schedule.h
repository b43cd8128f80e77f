// When a sequence under a ContextBound drops blocks, and which. Not thread-safe.
//
// Drops happen at fixed positions that depend on the bound and the block size alone. A drop "at" a
// position hides blocks from that position's query and all later ones, so no step may cross one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <list>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kvkeep/context_bound.h"
#include "kvkeep/layout.h"
#include "lib/base/digest.h"

namespace kvkeep {

inline constexpr int32_t kNever = std::numeric_limits<int32_t>::max();  // As a position.

// When, and how many. An immutable value.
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

// One sequence's drops, as far as they are known. They follow from the tokens, so they may be known
// beyond what the sequence has computed.
class DropRecord {
 public:
  explicit DropRecord(const DropSchedule& schedule) : schedule_(schedule) {}

  const DropSchedule& schedule() const { return schedule_; }

  // The position of the first drop that is not known.
  int32_t known_until() const { return schedule_.PositionOf(num_known_); }

  // The position of the drop that takes block `index`, or kNever if no known one does.
  int32_t DroppedAt(int32_t index) const;

  // Of a known drop.
  std::span<const int32_t> BlocksOf(int32_t drop) const;

  // What the first unknown drop takes, of the blocks between sinks and window: the oldest if the
  // schedule does not choose, and otherwise those with the lowest `ratings`, by block.
  std::vector<int32_t> Oldest() const;
  std::vector<int32_t> LowestRated(std::span<const float> ratings) const;

  // Makes the first unknown drop known.
  void Add(std::span<const int32_t> blocks);

  // Forgets the drops that depend on more than the first `num_tokens`.
  void Rewind(int32_t num_tokens);

 private:
  DropSchedule schedule_;
  int32_t num_known_ = 0;
  std::vector<int32_t> blocks_;      // [drop][drop_blocks]
  std::vector<int32_t> dropped_at_;  // [block]
};

// Remembers what each drop under a budget took, for longer than the blocks that it was chosen from
// may stay cached. A later request with the same prefix then needs only the blocks that survived.
// Without an entry it needs all that the drop chose from, and chooses again, with the same result.
class DropMemo {
 public:
  // An entry takes under 256 bytes. The least recently used goes first.
  explicit DropMemo(size_t max_entries = 65536) : max_entries_(max_entries) {}

  // Empty if it is not known. Valid until the next call.
  std::span<const int32_t> Find(const Digest& key);

  // `key` is not known yet.
  void Add(const Digest& key, uint32_t owner_id, std::vector<int32_t> blocks);

  void ForgetOwner(uint32_t owner_id);
  void ForgetAll();

 private:
  struct Entry {
    Digest key;
    uint32_t owner_id;
    std::vector<int32_t> blocks;
  };

  size_t max_entries_;
  std::list<Entry> by_use_;
  std::unordered_map<Digest, std::list<Entry>::iterator, DigestHash> entries_;
};

}  // namespace kvkeep
