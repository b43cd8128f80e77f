#include "lib/schedule/wait_queue.h"

#include <algorithm>
#include <chrono>
#include <vector>

namespace kvkeep {
namespace {

// These keep the work of one choice the same however long the queue is.
constexpr size_t kJobsPerTenant = 16;
constexpr size_t kMaxOffers = 32;

// A job that has been passed this often, or for this long, gets a reservation.
constexpr int32_t kMaxPasses = 64;
constexpr std::chrono::seconds kMaxPassTime{5};

constexpr int kBoostsPerAgingTime = 10;

}  // namespace

void WaitQueue::AddNew(Job& job) {
  AddFork(job);
  if (!job.ticket.group || !job.ticket.group->admitted) refusable_.Add(job.ticket);
}

void WaitQueue::AddFork(Job& job) {
  entries_[job.id()] = {&job};
  new_jobs_.Add(job.ticket);
}

void WaitQueue::AddPreempted(Job& job) {
  entries_[job.id()] = {&job};
  reserved_.emplace(job.ticket.priority, job.id());
}

void WaitQueue::Remove(const Job& job) {
  entries_.erase(job.id());
  new_jobs_.Remove(job.id());
  refusable_.Remove(job.id());
  reserved_.erase({job.ticket.priority, job.id()});
}

void WaitQueue::Admit(const Job& job, int64_t cost) {
  if (new_jobs_.contains(job.id())) new_jobs_.Admit(job.id(), cost);
  Remove(job);
  RequestGroup* group = job.ticket.group.get();
  if (group == nullptr || std::exchange(group->admitted, true)) return;
  for (const auto& [id, entry] : entries_) {
    if (entry.job->ticket.group.get() == group) refusable_.Remove(id);
  }
}

std::optional<RequestId> WaitQueue::OverBacklog(int32_t max_waiting) const {
  if (new_jobs_.count() <= max_waiting) return std::nullopt;
  const FairQueue::Shares all = new_jobs_.SharesByClass();
  for (const auto& [owner, share] : refusable_.SharesByClass()) {
    if (all.at(owner).count > max_waiting) return share.next_to_shed;
  }
  return std::nullopt;
}

Job* WaitQueue::Choose(Instant now, const std::function<bool(const Job&)>& fits) {
  const std::vector<std::vector<const Ticket*>> tenants = new_jobs_.HeadsByTenant(kJobsPerTenant);
  if (!reserved_.empty() &&
      (tenants.empty() || reserved_.begin()->first <= tenants[0][0]->priority)) {
    Job* reserved = entries_.at(reserved_.begin()->second).job;
    return fits(*reserved) ? reserved : nullptr;
  }

  std::set<RequestId> passed;
  for (const std::vector<const Ticket*>& tickets : tenants) {
    std::vector<std::pair<int32_t, RequestId>> order;
    order.reserve(tickets.size());
    for (const Ticket* ticket : tickets) {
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
      // Older jobs that lost only by having less cached are passed too.
      for (size_t i = 0; tickets[i]->id != id; ++i) passed.insert(tickets[i]->id);
      for (const RequestId other : passed) NotePassed(other, now);
      return job;
    }
  }
  return nullptr;
}

void WaitQueue::NotePassed(RequestId id, Instant now) {
  Entry& entry = entries_.at(id);
  entry.first_passed_at = entry.first_passed_at.value_or(now);
  if (++entry.passes == kMaxPasses || now - *entry.first_passed_at >= kMaxPassTime) {
    reserved_.emplace(entry.job->ticket.priority, id);
  }
}

void Aging::Add(Job& job) { by_priority_[job.ticket.priority][job.id()] = &job; }

void Aging::Remove(const Job& job) {
  const auto level = by_priority_.find(job.ticket.priority);
  level->second.erase(job.id());
  if (level->second.empty()) by_priority_.erase(level);
  if (aged() == &job) boost_.reset();
}

void Aging::Update(Instant now) {
  if (boost_) {
    next_at_ = now + aging_time_;
    if (!boost_->ends_at && boost_->job->kv.generated_tokens() > boost_->tokens_at_start) {
      boost_->ends_at = now + aging_time_ / kBoostsPerAgingTime;
    }
    if (boost_->ends_at && now >= *boost_->ends_at) boost_.reset();
  }
  if (now < next_at_ || by_priority_.empty()) return;
  // Background work is always outranked; other work only while there is better.
  Job* oldest = nullptr;
  for (auto level = by_priority_.upper_bound(std::min(by_priority_.begin()->first, 0));
       level != by_priority_.end(); ++level) {
    Job* first = level->second.begin()->second;
    if (oldest == nullptr || first->id() < oldest->id()) oldest = first;
  }
  if (oldest != nullptr && now - oldest->progressed_at >= aging_time_) {
    boost_ = {oldest, oldest->kv.generated_tokens(), now, aging_time_ / kBoostsPerAgingTime};
    next_at_ = now + aging_time_;
  }
}

bool Aging::HoldsOthersBack(Instant now) {
  boost_->hold_ends_at = boost_->hold_ends_at.value_or(now + boost_->hold_time);
  if (now < *boost_->hold_ends_at) return true;
  boost_->hold_ends_at.reset();
  boost_->hold_time *= 2;
  boost_->waits_since = now;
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
