#include "lib/schedule/aging.h"

#include <algorithm>

namespace kvkeep {
namespace {

constexpr int kTurnsPerAgingTime = 10;

}  // namespace

void Aging::Add(Job& job) { by_priority_[job.ticket().priority][job.id()] = &job; }

void Aging::Remove(const Job& job) {
  const auto level = by_priority_.find(job.ticket().priority);
  level->second.erase(job.id());
  if (level->second.empty()) by_priority_.erase(level);
  if (aged() == &job) turn_.reset();
}

void Aging::Update(Instant now) {
  if (turn_) {
    next_at_ = now + aging_time_;
    if (!turn_->ends_at && turn_->job->generated_tokens() > turn_->tokens_at_start) {
      turn_->ends_at = now + aging_time_ / kTurnsPerAgingTime;
    }
    if (turn_->ends_at && now >= *turn_->ends_at) turn_.reset();
  }
  if (now < next_at_ || by_priority_.empty()) return;
  // Background work is always outranked; other work only while there is better.
  Job* oldest = nullptr;
  for (auto level = by_priority_.upper_bound(std::min(by_priority_.begin()->first, 0));
       level != by_priority_.end(); ++level) {
    Job* first = level->second.begin()->second;
    if (oldest == nullptr || first->id() < oldest->id()) oldest = first;
  }
  if (oldest != nullptr && now - oldest->progressed_at() >= aging_time_) {
    turn_ = {oldest, oldest->generated_tokens(), now, aging_time_ / kTurnsPerAgingTime};
    next_at_ = now + aging_time_;
  }
}

bool Aging::HoldsOthersBack(Instant now) {
  turn_->hold_ends_at = turn_->hold_ends_at.value_or(now + turn_->hold_time);
  if (now < *turn_->hold_ends_at) return true;
  turn_->hold_ends_at.reset();
  turn_->hold_time *= 2;
  turn_->waits_since = now;
  return false;
}

int32_t Aging::num_background() const {
  size_t count = 0;
  for (auto level = by_priority_.upper_bound(0); level != by_priority_.end(); ++level) {
    count += level->second.size();
  }
  return static_cast<int32_t>(count);
}

}  // namespace kvkeep
