#include "lib/schedule/job.h"

#include <algorithm>
#include <utility>

namespace kvkeep {

Job::Job(Ticket ticket, Sequence sequence, const JobShape& shape)
    : ticket_(std::move(ticket)),
      shape_(shape),
      was_computed_(sequence.num_tokens()),
      progressed_at_(ticket_.arrived_at) {
  branches_.push_back(std::move(sequence));
}

int32_t Job::generated_tokens() const {
  return std::max(depth(), static_cast<int32_t>(history_.size()));
}

int32_t Job::CachedTokens(int32_t begin, int32_t end) const {
  const int32_t furthest = std::max(furthest_before_preemption_, sequence().num_computed_tokens());
  end = std::min({end, furthest, prompt_tokens()});
  if (begin >= end) return 0;
  return static_cast<int32_t>(
      std::count(was_computed_.begin() + begin, was_computed_.begin() + end, false));
}

std::optional<int32_t> Job::DroppedTokens() const {
  const DropSchedule& schedule = sequence().drop_schedule();
  if (!schedule.drops()) return std::nullopt;
  const int32_t furthest = std::max(furthest_before_preemption_, sequence().num_computed_tokens());
  return schedule.DroppedTokensBy(furthest - 1);
}

void Job::Start(Instant now, int32_t places) {
  started_at_ = now;
  shape_.width = std::min(shape_.width, places);
}

bool Job::Reserve(int32_t count) {
  return std::ranges::all_of(branches_, [&](Sequence& branch) { return branch.Reserve(count); });
}

int32_t Job::Commit(int32_t count, Instant now) {
  const int32_t first = sequence().num_computed_tokens();
  if (first + count > furthest_before_preemption_) progressed_at_ = now;
  for (int32_t position = first; position < std::min(first + count, prompt_tokens()); ++position) {
    was_computed_[position] = true;
  }
  for (Sequence& branch : branches_) branch.Commit(count);
  const auto repeated = static_cast<int32_t>(
      std::clamp(furthest_before_preemption_ - first, 0, count) * branches_.size());
  if (sequence().num_remaining_tokens() == 0 && depth() < std::ssize(history_)) {
    Apply(history_[depth()]);
  }
  return repeated;
}

bool Job::WantsLogitsAfter(int32_t count) const {
  return count == sequence().num_remaining_tokens() && depth() >= std::ssize(history_);
}

void Job::Continue(std::vector<Branch> next) { Apply(history_.emplace_back(std::move(next))); }

Job Job::Fork(RequestId id) {
  shape_.width = 1;
  Ticket ticket = ticket_;
  ticket.id = id;
  ticket.count = 1;
  Job fork(std::move(ticket), sequence().Fork(), shape_);
  fork.was_computed_ = was_computed_;
  fork.progressed_at_ = progressed_at_;
  fork.started_at_ = started_at_;
  return fork;
}

void Job::Preempt() {
  furthest_before_preemption_ =
      std::max(furthest_before_preemption_, sequence().num_computed_tokens());
  ++preemptions_;
  if (history_.empty()) return sequence().Suspend();
  while (branches_.size() > 1) branches_.pop_back();
  sequence().Rewind(prompt_tokens());
}

void Job::LeaveScope() {
  for (Sequence& branch : branches_) branch.LeaveScope();
}

void Job::Apply(std::span<const Branch> next) {
  std::vector<Sequence> branches;
  branches.reserve(next.size());
  for (const Branch& branch : next) {
    branches.emplace_back(branches_[branch.parent].Fork()).Append(branch.token);
  }
  branches_.swap(branches);
}

}  // namespace kvkeep
