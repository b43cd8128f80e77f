#include "lib/schedule/waiting_room.h"

#include <algorithm>
#include <vector>

namespace kvkeep {
namespace {

// These keep the work of one choice the same however long the queue is.
constexpr size_t kTurnDepth = 16;
constexpr size_t kMaxOffers = 32;

}  // namespace

void WaitingRoom::AddNew(Job& job) {
  entries_[job.id()] = {&job};
  new_jobs_.Add(job.ticket());
  if (!job.ticket().group || !job.ticket().group->admitted) refusable_.Add(job.ticket());
}

void WaitingRoom::AddFork(Job& job) {
  entries_[job.id()] = {&job};
  new_jobs_.Add(job.ticket());
}

void WaitingRoom::AddPreempted(Job& job) {
  entries_[job.id()] = {&job};
  seniors_.emplace(job.ticket().priority, job.id());
}

void WaitingRoom::Remove(const Job& job) {
  entries_.erase(job.id());
  new_jobs_.Remove(job.id());
  refusable_.Remove(job.id());
  seniors_.erase({job.ticket().priority, job.id()});
}

void WaitingRoom::Admit(const Job& job, int64_t cost) {
  if (new_jobs_.contains(job.id())) new_jobs_.Admit(job.id(), cost);
  Remove(job);
  RequestGroup* group = job.ticket().group.get();
  if (group == nullptr || std::exchange(group->admitted, true)) return;
  for (const auto& [id, entry] : entries_) {
    if (entry.job->ticket().group.get() == group) refusable_.Remove(id);
  }
}

std::optional<RequestId> WaitingRoom::OverBacklog(int32_t max_waiting) const {
  if (new_jobs_.count() <= max_waiting) return std::nullopt;
  const FairQueue::Shares all = new_jobs_.SharesByClass();
  for (const auto& [owner, share] : refusable_.SharesByClass()) {
    if (all.at(owner).count > max_waiting) return share.least_deserving;
  }
  return std::nullopt;
}

Job* WaitingRoom::Choose(Instant now, const std::function<bool(const Job&)>& fits) {
  const std::vector<std::vector<const Ticket*>> turns = new_jobs_.Turns(kTurnDepth);
  if (!seniors_.empty() && (turns.empty() || seniors_.begin()->first <= turns[0][0]->priority)) {
    Job* senior = entries_.at(seniors_.begin()->second).job;
    return fits(*senior) ? senior : nullptr;
  }

  std::set<RequestId> passed;
  for (const std::vector<const Ticket*>& turn : turns) {
    std::vector<std::pair<int32_t, RequestId>> order;
    order.reserve(turn.size());
    for (const Ticket* ticket : turn) {
      order.emplace_back(-entries_.at(ticket->id).job->sequence().LongestCachedPrefix(),
                         ticket->id);
    }
    std::ranges::sort(order);
    for (const auto& [cached, id] : order) {
      Job* job = entries_.at(id).job;
      if (!fits(*job)) {
        passed.insert(id);
        if (passed.size() == kMaxOffers) return nullptr;
        continue;
      }
      for (size_t i = 0; turn[i]->id != id; ++i) passed.insert(turn[i]->id);
      for (const RequestId other : passed) NotePassed(other, now);
      return job;
    }
  }
  return nullptr;
}

void WaitingRoom::NotePassed(RequestId id, Instant now) {
  Entry& entry = entries_.at(id);
  entry.first_passed_at = entry.first_passed_at.value_or(now);
  if (++entry.passes == kMaxPasses || now - *entry.first_passed_at >= kMaxPassTime) {
    seniors_.emplace(entry.job->ticket().priority, id);
  }
}

}  // namespace kvkeep
