#include "lib/cache/out_of_window.h"

#include <algorithm>
#include <cstddef>
#include <optional>

namespace kvkeep {
namespace {

constexpr size_t kMaxResumePoints = 16;
// Slack is this part of the pool, from a block up to a long question.
constexpr int64_t kPoolPerSlack = 32;
constexpr int64_t kMaxSlackTokens = 512;

}  // namespace

OutOfWindowBlocks::OutOfWindowBlocks(const Layout& layout, const BlockPool& pool)
    : slack_tokens_(static_cast<int32_t>(
          std::clamp<int64_t>(layout.TokensThatFit(pool.capacity_bytes()) / kPoolPerSlack,
                              layout.block_tokens(), kMaxSlackTokens))) {}

void OutOfWindowBlocks::AddResumePoint(int32_t position) {
  if (position <= 0 || resume_points_.size() == kMaxResumePoints) return;
  if (std::ranges::count(resume_points_, position) == 0) resume_points_.push_back(position);
}

bool OutOfWindowBlocks::IsWanted(BlockView view) const {
  return std::ranges::any_of(resume_points_, [&](int32_t position) {
    return view.begin < position && view.end > position - slack_tokens_;
  });
}

void OutOfWindowBlocks::Add(const BlockKey& key, int64_t bytes, BlockView view) {
  if (IsWanted(view)) {
    wanted_bytes_ += bytes;
    return;
  }
  spares_.push_back({key, bytes});
  spare_bytes_ += bytes;
}

void OutOfWindowBlocks::MakeRoom(BlockPool& pool, int64_t bytes) {
  const int64_t allowance_bytes = (pool.available_bytes() - bytes - wanted_bytes_) / 2;
  while (pool.free_bytes() < bytes && !spares_.empty() && spare_bytes_ > allowance_bytes) {
    const auto middle = spares_.begin() + std::ssize(spares_) / 2;
    if (const std::optional<BlockId> id = pool.Find(middle->key)) pool.EvictIfCached(*id);
    spare_bytes_ -= middle->bytes;
    spares_.erase(middle);
  }
}

void OutOfWindowBlocks::ForgetBlocks() {
  spares_.clear();
  spare_bytes_ = wanted_bytes_ = 0;
}

}  // namespace kvkeep
