#include "lib/policy/lru_shadow.h"

#include <algorithm>
#include <cmath>
namespace kvkeep {
namespace {

// In requests.
constexpr double kComparedRequests = 2000;
constexpr double kCountedWriteRequests = 500;
constexpr double kRequestsToRaisePrice = 300;
constexpr int64_t kTrialRequests = 64;
constexpr double kRecentRequests = 64;

constexpr int kMaxLostTrials = 7;
constexpr double kChangeInMisses = 0.2;

// Of LRU's writes. It is below the half that is wanted, since a disk takes everything at first.
constexpr double kTargetWrites = 0.4;
constexpr double kMaxPrice = 0.9;

}  // namespace

void LruShadow::Renew(uint32_t run, int32_t blocks) {
  Take(run, INT32_MAX);
  order_.PushBack(links_, run);
  blocks_[run] = blocks;
  size_ += blocks;
}

int32_t LruShadow::Take(uint32_t run, int32_t blocks) {
  int32_t& left = GrowTo(blocks_, run);
  blocks = std::min(blocks, left);
  left -= blocks;
  size_ -= blocks;
  if (blocks > 0 && left == 0) order_.Remove(links_, run);
  return blocks;
}

void LruShadow::EvictDownTo(int64_t blocks) {
  while (size_ > blocks) {
    Take(order_.front(), static_cast<int32_t>(std::min<int64_t>(size_ - blocks, INT32_MAX)));
  }
}

void LruShadow::Compare(int64_t hits, int64_t lru_hits, int64_t known_blocks, int64_t blocks) {
  const double kept = 1 - 1.0 / kComparedRequests;
  const auto lead = static_cast<double>(hits - lru_hits);
  lead_ = lead_ * kept + lead;
  lead_squared_ = lead_squared_ * kept + lead * lead;
  const double writes_kept = 1 - 1.0 / kCountedWriteRequests;
  writes_ *= writes_kept;
  lru_writes_ = lru_writes_ * writes_kept + static_cast<double>(blocks - lru_hits);

  // Keeping old blocks loses hits before it gains any, so a trial must last. While LRU decides,
  // nothing shows how the other order would do, so each loss doubles the time to the next trial.
  lru_misses_ +=
      (static_cast<double>(known_blocks - lru_hits) / static_cast<double>(blocks) - lru_misses_) /
      kRecentRequests;
  if (lru_requests_left_ > 0 && lru_misses_ > lru_misses_at_loss_ + kChangeInMisses) {
    lead_ = lead_squared_ = 0;  // The traffic has changed.
    lru_requests_left_ = lost_trials_ = 0;
  } else if (lru_requests_left_ > 0) {
    --lru_requests_left_;
  } else if (Lead() > 1) {
    lost_trials_ = 0;
  } else if (++trial_requests_ >= kTrialRequests && Lead() < -1) {
    lru_requests_left_ = kTrialRequests << lost_trials_;
    lost_trials_ = std::min(lost_trials_ + 1, kMaxLostTrials);
    trial_requests_ = 0;
    lru_misses_at_loss_ = lru_misses_;
  }
}

// The price rises until writes are at their target, but never at the cost of a lead over LRU.
void LruShadow::AdjustPrice(bool lost_writes) {
  const double excess = writes_ / std::max(lru_writes_, 1.0) - kTargetWrites;
  const double margin = lead_squared_ > 0 ? Lead() - 1 : 1;
  const double change = lost_writes ? 1 : std::clamp(std::min(excess, margin), -1.0, 1.0);
  write_price_ = std::clamp(write_price_ + change / kRequestsToRaisePrice, 0.0, kMaxPrice);
}

// In standard deviations.
double LruShadow::Lead() const { return lead_squared_ > 0 ? lead_ / std::sqrt(lead_squared_) : 0; }

}  // namespace kvkeep
