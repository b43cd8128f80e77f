#include "lib/policy/run_queue.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvkeep {
namespace {

constexpr size_t kShortlistRuns = 8;
constexpr size_t kMaxNominatedRuns = 64;

// A search takes two runs from each of a few stretches of the queue. A small queue lies in the
// CPU's caches, so there it can afford more of them.
struct Effort {
  int stretches;
  size_t stretch_runs;
};
constexpr size_t kSmallQueueRuns = 16384;
constexpr Effort kSmallQueueEffort{4, 16};
constexpr Effort kLargeQueueEffort{1, 48};

// A rank is remembered as no more than this many times the lowest, so that each is renewed in time.
constexpr float kMaxRankRatio = 1024;

}  // namespace

void RunQueue::Insert(uint32_t run) {
  GrowTo(index_of_, run) = static_cast<uint32_t>(members_.size());
  members_.push_back({.run = run});
  Nominate(run);
}

void RunQueue::Remove(uint32_t run) {
  const uint32_t index = index_of_[run];
  if (members_[index].is_listed) {
    std::erase_if(shortlist_, [&](Ranked each) { return each.run == run; });
  }
  members_[index] = members_.back();
  index_of_[members_.back().run] = index;
  members_.pop_back();
}

void RunQueue::Nominate(uint32_t run) {
  Member& member = members_[index_of_[run]];
  member.rank = 0;
  if (shortlist_.size() < kMaxNominatedRuns) List(member);
}

const std::vector<RunQueue::Ranked>& RunQueue::Search(
    const Runs& runs, bool is_by_age, const std::function<float(uint32_t run)>& rank_of) {
  if (empty()) return shortlist_;
  const Effort effort = members_.size() <= kSmallQueueRuns ? kSmallQueueEffort : kLargeQueueEffort;
  for (int i = 0; i < effort.stretches; ++i)
    ListFromNext(effort.stretch_runs, runs.now(), is_by_age);
  for (Ranked& each : shortlist_) each.rank = rank_of(each.run);
  std::ranges::sort(shortlist_, {}, [](Ranked each) { return std::pair(each.rank, each.run); });
  for (size_t i = kShortlistRuns; i < shortlist_.size(); ++i) {
    const auto [rank, run] = shortlist_[i];
    members_[index_of_[run]] = {
        .ranked_at = runs.now(),
        .rank = std::min(rank, kMaxRankRatio * shortlist_[kShortlistRuns - 1].rank),
        .fall_rate = static_cast<float>(1 / runs.Slack(run)),
        .run = run};
  }
  shortlist_.resize(std::min(shortlist_.size(), kShortlistRuns));
  return shortlist_;
}

void RunQueue::List(Member& member) {
  if (!std::exchange(member.is_listed, true)) shortlist_.push_back({0, member.run});
}

// The lowest, if ranks fall inversely with age as most do, and the one that has aged most, in case
// they do not.
void RunQueue::ListFromNext(size_t count, int64_t now, bool is_by_age) {
  std::pair<float, Member*> lowest(INFINITY, nullptr);
  std::pair<float, Member*> stalest(0, nullptr);
  for (count = std::min(count, members_.size()); count > 0; --count) {
    if (++hand_ >= members_.size()) hand_ = 0;
    Member& member = members_[hand_];
    if (member.is_listed) continue;
    const float growth = 1 + static_cast<float>(now - member.ranked_at) * member.fall_rate;
    const float rank = is_by_age && member.rank > 0 ? member.fall_rate : member.rank;
    if (rank <= lowest.first * growth) lowest = {rank / growth, &member};
    if (growth > stalest.first) stalest = {growth, &member};
  }
  for (Member* member : {lowest.second, stalest.second}) {
    if (member != nullptr) List(*member);
  }
}

}  // namespace kvkeep
