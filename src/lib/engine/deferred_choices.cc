#include "lib/engine/deferred_choices.h"

#include <algorithm>

namespace kvkeep {

void DeferredChoices::Add(RequestId id, std::span<const float> logits) {
  Entry& entry = entries_[id];
  entry.logits = logits;
  entry.served_in_round = round_;
}

bool DeferredChoices::Continue(Instant::duration allowance) {
  std::vector<RequestId> order;
  for (const auto& [id, entry] : entries_) {
    if (!entry.logits.empty()) order.push_back(id);
  }
  if (order.empty()) return false;
  ++round_;
  std::ranges::stable_sort(
      order, {}, [this](RequestId id) { return entries_.at(id).last_cost + entries_.at(id).cost; });
  const RequestId longest_waiting =
      std::ranges::min(order, {}, [this](RequestId id) { return entries_.at(id).served_in_round; });

  const Instant until = now_() + allowance * 3 / 4;
  for (const RequestId id : order) {
    Serve(id, until);
    if (now_() >= until) break;
  }
  Serve(longest_waiting, now_() + allowance / 4);
  CopyLogits();
  return true;
}

void DeferredChoices::Serve(RequestId id, Instant until) {
  auto found = entries_.find(id);
  if (found == entries_.end() || found->second.logits.empty()) return;
  const Instant start = now_();
  const bool chosen = offer_(id, found->second.logits, until);
  // The choice may have ended the job.
  found = entries_.find(id);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  entry.cost += now_() - start;
  entry.served_in_round = round_;
  if (chosen) entry = {.last_cost = entry.cost};
}

// The executor's next step overwrites its own.
void DeferredChoices::CopyLogits() {
  std::map<const float*, std::shared_ptr<const std::vector<float>>> copies;
  for (auto& [id, entry] : entries_) {
    if (entry.logits.empty() || entry.copy) continue;
    auto& copy = copies[entry.logits.data()];
    if (!copy)
      copy = std::make_shared<std::vector<float>>(entry.logits.begin(), entry.logits.end());
    entry.copy = copy;
    entry.logits = *copy;
  }
}

}  // namespace kvkeep
