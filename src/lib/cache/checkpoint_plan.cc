#include "lib/cache/checkpoint_plan.h"

#include <algorithm>
#include <bit>

namespace kvkeep {
namespace {

// A whole step by default, so that sparse checkpoints cut none short.
constexpr uint64_t kMinSparseTokens = 512;
constexpr uint64_t kMinSparseParts = 4;
constexpr int64_t kKvBytesPerSparseByte = 8;
// A long text is often followed by a question, which the next prompt changes. A multiple of every
// block size.
constexpr int32_t kQuestionTokens = 256;

// An edit costs at most about a quarter of the prompt again, and less where checkpoints are small
// beside the attention layers' blocks. A power of two, so that prompts of all lengths agree.
int32_t SparseTokens(const Layout& layout, int32_t prompt_tokens) {
  uint64_t tokens = std::bit_ceil(static_cast<uint64_t>(prompt_tokens)) / kMinSparseParts;
  if (layout.RowBytes() > 0) {
    const uint64_t blocks = kKvBytesPerSparseByte * layout.StateBytes() / layout.RowBytes();
    tokens = std::min(tokens, std::bit_ceil(blocks) * layout.block_tokens());
  }
  return static_cast<int32_t>(std::max(tokens, kMinSparseTokens));
}

}  // namespace

PendingPrompts::Entry::Entry(PendingPrompts& prompts, std::span<const Digest> chain_keys)
    : prompts_(prompts), blocks_(chain_keys.size()) {
  std::ranges::transform(chain_keys, blocks_.begin(), DigestHash());
  for (const uint64_t block : blocks_) ++prompts_.counts_[block];
}

PendingPrompts::Entry::~Entry() {
  for (const uint64_t block : blocks_) {
    const auto count = prompts_.counts_.find(block);
    if (--count->second == 0) prompts_.counts_.erase(count);
  }
}

// Counts never rise along a prompt, and fall where another leaves it.
std::optional<int32_t> PendingPrompts::Entry::NextParting(int32_t blocks) const {
  if (blocks >= num_blocks()) return std::nullopt;
  const int32_t together = prompts_.counts_.at(blocks_[blocks]);
  if (together == 1) return std::nullopt;
  const auto end =
      std::partition_point(blocks_.begin() + blocks, blocks_.end(),
                           [&](uint64_t block) { return prompts_.counts_.at(block) == together; });
  return static_cast<int32_t>(end - blocks_.begin());
}

int32_t PendingPrompts::CountOf(const Digest& chain_key) const {
  const auto count = counts_.find(DigestHash()(chain_key));
  return count == counts_.end() ? 0 : count->second;
}

CheckpointPlan::CheckpointPlan(const Layout& layout, CheckpointRule rule, int32_t prompt_tokens)
    : rule_(rule), block_tokens_(layout.block_tokens()), prompt_tokens_(prompt_tokens) {
  switch (rule) {
    case CheckpointRule::kDefault:
      // The same prompt again must compute its last token.
      Add(prompt_tokens - 1, CheckpointKind::kPromptEnd);
      sparse_tokens_ = SparseTokens(layout, prompt_tokens);
      break;
    case CheckpointRule::kEveryBlock:
      sparse_tokens_ = block_tokens_;
      break;
    case CheckpointRule::kRequestEnd:
      Add(prompt_tokens, CheckpointKind::kRolling);
      break;
  }
}

void CheckpointPlan::Add(int32_t position, CheckpointKind kind) {
  if (block_tokens_ == 0 || position < block_tokens_ || position > prompt_tokens_) return;
  if (kind == CheckpointKind::kParted && rule_ != CheckpointRule::kDefault) return;
  CheckpointKind& planned = points_[position - position % block_tokens_];
  planned = std::max(planned, kind);
}

std::optional<CheckpointPlan::Point> CheckpointPlan::NextAfter(
    int32_t position, int32_t last_checkpoint, const PendingPrompts::Entry* pending) const {
  std::optional<Point> next;
  const auto consider = [&](int32_t at, CheckpointKind kind) {
    if (!next || at < next->position || (at == next->position && kind > next->kind)) {
      next = {at, kind};
    }
  };
  if (const auto planned = points_.upper_bound(position); planned != points_.end()) {
    consider(planned->first, planned->second);
  }
  if (sparse_tokens_ > 0) {
    // One that closely follows another would save too little.
    const int64_t after =
        std::max<int64_t>(position, int64_t{last_checkpoint} + sparse_tokens_ / 2);
    const int64_t at = (after / sparse_tokens_ + 1) * sparse_tokens_;
    if (at <= prompt_tokens_) consider(static_cast<int32_t>(at), CheckpointKind::kSparse);
    const int32_t before_question = (prompt_tokens_ / kQuestionTokens - 1) * kQuestionTokens;
    if (before_question > after) consider(before_question, CheckpointKind::kSparse);
  }
  if (pending != nullptr && rule_ == CheckpointRule::kDefault) {
    if (const std::optional<int32_t> blocks = pending->NextParting(position / block_tokens_)) {
      consider(*blocks * block_tokens_, CheckpointKind::kParted);
    }
  }
  return next;
}

}  // namespace kvkeep
