#include "lib/cache/drop_schedule.h"

#include <algorithm>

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

}  // namespace kvkeep
