#include "lib/schedule/fair_queue.h"

#include <algorithm>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep {

void FairQueue::Add(const Ticket& ticket) {
  KVKEEP_CHECK(tickets_.emplace(ticket.id, ticket).second);
  Lane& lane = lanes_[ticket.priority][ticket.tenant];
  lane.ids.insert(ticket.id);
  lane.count += ticket.count;
  count_ += ticket.count;
  lane.weight += ticket.weight;
  weight_ += ticket.weight;
}

void FairQueue::Remove(RequestId id) {
  const auto entry = tickets_.extract(id);
  if (!entry) return;
  const Ticket& ticket = entry.mapped();
  count_ -= ticket.count;
  weight_ -= ticket.weight;
  Lanes& lanes = lanes_.at(ticket.priority);
  Lane& lane = lanes.at(ticket.tenant);
  lane.ids.erase(id);
  lane.count -= ticket.count;
  lane.weight -= ticket.weight;
  if (lane.ids.empty()) lanes.erase(ticket.tenant);
  if (lanes.empty()) lanes_.erase(ticket.priority);
}

void FairQueue::Admit(RequestId id, int64_t cost) {
  const std::string& tenant = tickets_.at(id).tenant;
  last_start_ = StartOf(tenant);
  charged_[tenant] = last_start_ + cost;
  Remove(id);
}

const Ticket* FairQueue::Oldest() const {
  return tickets_.empty() ? nullptr : &tickets_.begin()->second;
}

std::vector<std::vector<const Ticket*>> FairQueue::HeadsByTenant(size_t depth) const {
  std::vector<std::vector<const Ticket*>> heads;
  if (lanes_.empty()) return heads;
  for (const auto& [tenant, lane] : lanes_.begin()->second) {
    std::vector<const Ticket*>& head = heads.emplace_back();
    for (auto id = lane.ids.begin(); id != lane.ids.end() && head.size() < depth; ++id) {
      head.push_back(&tickets_.at(*id));
    }
  }
  std::ranges::sort(heads, {}, [this](const std::vector<const Ticket*>& head) {
    return std::pair(StartOf(head.front()->tenant), head.front()->id);
  });
  return heads;
}

RequestId FairQueue::NextToShed(By measure) const {
  const auto largest =
      std::ranges::max_element(lanes_.rbegin()->second, {}, [&](const auto& entry) {
        const Lane& lane = entry.second;
        return std::pair(measure == By::kCount ? lane.count : lane.weight, *lane.ids.rbegin());
      });
  return *largest->second.ids.rbegin();
}

FairQueue::Shares FairQueue::SharesByClass() const {
  Shares shares;
  for (const auto& [priority, lanes] : lanes_) {
    for (const auto& [tenant, lane] : lanes) {
      Share& share = shares[{tenant, priority > 0}];
      // Priorities rise, so the last lane of a class has the one to refuse.
      share = {share.count + lane.count, *lane.ids.rbegin()};
    }
  }
  return shares;
}

// Never before the last admitted start, so that a tenant cannot save up by being idle.
int64_t FairQueue::StartOf(const std::string& tenant) const {
  const auto charged = charged_.find(tenant);
  return charged == charged_.end() ? last_start_ : std::max(charged->second, last_start_);
}

}  // namespace kvkeep
