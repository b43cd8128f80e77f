// Which blocks of one sequence each of its drops takes, as far as that is known. It follows from
// the tokens, so it may be known beyond what the sequence has computed.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "lib/cache/drop_schedule.h"

namespace kvkeep {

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

}  // namespace kvkeep
