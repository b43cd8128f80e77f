#include "lib/cache/drop_record.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep {

int32_t DropRecord::DroppedAt(int32_t index) const {
  return index < std::ssize(dropped_at_) ? dropped_at_[index] : kNever;
}

std::span<const int32_t> DropRecord::BlocksOf(int32_t drop) const {
  const size_t count = schedule_.drop_blocks();
  return std::span(blocks_).subspan(drop * count, count);
}

std::vector<int32_t> DropRecord::Oldest() const {
  std::vector<int32_t> blocks(schedule_.drop_blocks());
  std::iota(blocks.begin(), blocks.end(),
            schedule_.sink_blocks() + static_cast<int32_t>(blocks_.size()));
  return blocks;
}

std::vector<int32_t> DropRecord::LowestRated(std::span<const float> ratings) const {
  const int32_t end = known_until() / schedule_.block_tokens();
  KVKEEP_CHECK(std::ssize(ratings) == end);
  std::vector<int32_t> blocks;
  for (int32_t index = schedule_.sink_blocks(); index < end - schedule_.window_blocks(); ++index) {
    if (DroppedAt(index) == kNever) blocks.push_back(index);
  }
  std::ranges::sort(blocks, {}, [&](int32_t index) {
    const float rating = ratings[index];
    return std::pair(std::isnan(rating) ? -std::numeric_limits<float>::infinity() : rating, index);
  });
  blocks.resize(schedule_.drop_blocks());
  return blocks;
}

void DropRecord::Add(std::span<const int32_t> blocks) {
  const int32_t position = known_until();
  dropped_at_.resize(position / schedule_.block_tokens(), kNever);
  for (const int32_t index : blocks) dropped_at_[index] = position;
  blocks_.insert(blocks_.end(), blocks.begin(), blocks.end());
  ++num_known_;
}

void DropRecord::Rewind(int32_t num_tokens) {
  for (; num_known_ > schedule_.DropsBy(num_tokens); --num_known_) {
    for (const int32_t index : BlocksOf(num_known_ - 1)) dropped_at_[index] = kNever;
  }
  blocks_.resize(static_cast<size_t>(num_known_) * schedule_.drop_blocks());
}

}  // namespace kvkeep
