#include "lib/cache/drop_schedule.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep {
namespace {

// A drop takes this part of what is kept. More would waste memory, and less would shorten the steps
// of a prefill. Changing these changes answers, but keys follow.
constexpr int32_t kKeptPerDropped = 8;
constexpr int32_t kMaxDropTokens = 256;
constexpr int32_t kBudgetPerDefaultWindow = 4;

}  // namespace

DropSchedule::DropSchedule(const ContextBound& bound, int32_t block_tokens,
                           std::string_view rating_id) {
  if (!bound.drops()) return;
  const auto blocks = [&](int32_t tokens) { return (tokens + block_tokens - 1) / block_tokens; };
  block_tokens_ = block_tokens;
  sink_blocks_ = blocks(bound.sink_tokens);
  window_blocks_ = blocks(bound.window_tokens);
  const int32_t budget_blocks = blocks(bound.budget_tokens);
  if (window_blocks_ == 0) {
    window_blocks_ = std::max(
        std::min(budget_blocks / kBudgetPerDefaultWindow, budget_blocks - sink_blocks_), 1);
  }
  kept_blocks_ = std::max(budget_blocks, sink_blocks_ + window_blocks_);
  drop_blocks_ =
      std::max(std::min(kept_blocks_ / kKeptPerDropped, kMaxDropTokens / block_tokens), 1);
  key_ = Hasher()
             .Add("sink_blocks", sink_blocks_)
             .Add("window_blocks", window_blocks_)
             .Add("kept_blocks", kept_blocks_)
             .Add("drop_blocks", drop_blocks_)
             .Add("rating", chooses() ? rating_id : std::string_view())
             .Finish();
}

int32_t DropSchedule::PositionOf(int32_t drop) const {
  if (!drops()) return kNever;
  const int64_t blocks = kept_blocks_ + (int64_t{drop} + 1) * drop_blocks_;
  return static_cast<int32_t>(std::min<int64_t>(blocks * block_tokens_, kNever));
}

int32_t DropSchedule::DropsBy(int32_t position) const {
  return drops() ? std::max(position / block_tokens_ - kept_blocks_, 0) / drop_blocks_ : 0;
}

int32_t DropSchedule::DroppedTokensBy(int32_t position) const {
  return DropsBy(position) * drop_blocks_ * block_tokens_;
}

int64_t DropSchedule::PeakBytes(const Layout& layout, int32_t tokens, int32_t step_tokens) const {
  return layout.PeakBytes(std::min(tokens, PositionOf(0)), step_tokens);
}

Digest DropSchedule::Mark(const Digest& chain_key) const {
  return Hasher().Add("parent", chain_key).Add("bound", key_).Finish();
}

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
  // A total order, so that every process chooses alike: NaN is lowest, and ties go to the oldest.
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

std::span<const int32_t> DropMemo::Find(const Digest& key) {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) return {};
  by_use_.splice(by_use_.end(), by_use_, entry->second);
  return entry->second->blocks;
}

void DropMemo::Add(const Digest& key, uint32_t owner_id, std::vector<int32_t> blocks) {
  if (entries_.size() == max_entries_) {
    entries_.erase(by_use_.front().key);
    by_use_.pop_front();
  }
  blocks.shrink_to_fit();
  const auto entry = by_use_.insert(by_use_.end(), {key, owner_id, std::move(blocks)});
  const bool inserted = entries_.emplace(key, entry).second;
  KVKEEP_CHECK(inserted);
}

void DropMemo::ForgetOwner(uint32_t owner_id) {
  std::erase_if(entries_, [&](const auto& entry) { return entry.second->owner_id == owner_id; });
  by_use_.remove_if([&](const Entry& entry) { return entry.owner_id == owner_id; });
}

void DropMemo::ForgetAll() {
  entries_.clear();
  by_use_.clear();
}

}  // namespace kvkeep
