#include "lib/engine/choices.h"

#include <algorithm>
#include <atomic>

namespace kvkeep {

void Choices::Task::Work(Instant until) {
  while (const std::optional<Decoder::Choice> choice = decoder->NextBy(logits, until)) {
    if (choice->stop || accepted == draft.size() || choice->token != draft[accepted]) {
      last = choice;
      return;
    }
    logits = draft_logits[accepted++];
  }
}

void Choices::Add(RequestId id, Decoder& decoder, Logits logits, std::span<const Token> draft) {
  Entry& entry = entries_[id];
  entry.task = Task{.decoder = &decoder,
                    .logits = logits.front(),
                    .draft = draft,
                    .draft_logits = logits.subspan(1)};
  entry.served_in_round = round_;
  added_.push_back(id);
}

void Choices::Begin() {
  ForEachTask(std::exchange(added_, {}), [](Entry& entry) { entry.task->Work(Instant::min()); });
}

bool Choices::Continue(Instant::duration allowance) {
  std::vector<RequestId> order;
  for (const auto& [id, entry] : entries_) {
    if (entry.task) order.push_back(id);
  }
  if (order.empty()) return false;
  ++round_;
  std::ranges::stable_sort(order, {}, [this](RequestId id) {
    return entries_.at(id).last_cost + entries_.at(id).task->cost;
  });
  const RequestId longest_waiting =
      std::ranges::min(order, {}, [this](RequestId id) { return entries_.at(id).served_in_round; });

  Serve(order, now() + allowance * 3 / 4);
  if (const auto found = entries_.find(longest_waiting);
      found != entries_.end() && found->second.task) {
    Serve({&longest_waiting, 1}, now() + allowance / 4);
  }
  CopyLogits();
  return true;
}

// The concurrent ones begin in the order of `ids`, and then the rest. All are reported at the end.
void Choices::ForEachTask(std::span<const RequestId> ids, const std::function<void(Entry&)>& work) {
  std::vector<Entry*> concurrent;
  std::vector<Entry*> serial;
  for (const RequestId id : ids) {
    Entry& entry = entries_.at(id);
    (entry.task->decoder->is_concurrent() ? concurrent : serial).push_back(&entry);
  }
  std::atomic<size_t> next = 0;
  if (!concurrent.empty()) {
    executor_.ParallelFor(static_cast<int32_t>(concurrent.size()),
                          [&](int32_t /*task*/) { work(*concurrent[next++]); });
  }
  for (Entry* entry : serial) work(*entry);
  for (const RequestId id : ids) Report(id);
}

// The first is served however late it is.
void Choices::Serve(std::span<const RequestId> ids, Instant until) {
  const Entry* first = &entries_.at(ids.front());
  ForEachTask(ids, [&](Entry& entry) {
    const Instant start = now();
    if (start >= until && &entry != first) return;
    Task& task = *entry.task;
    task.Work(until);
    task.cost += now() - start;
    entry.served_in_round = round_;
    if (task.last) entry.last_cost = task.cost / static_cast<int64_t>(task.accepted + 1);
  });
}

void Choices::Report(RequestId id) {
  std::optional<Task>& task = entries_.at(id).task;
  while (task->reported < task->accepted) hooks_.on_accepted(id, task->reported++);
  if (!task->last) return;
  const Decoder::Choice choice = *task->last;
  task.reset();
  hooks_.on_chosen(id, choice);
}

// The executor's next step overwrites its own.
void Choices::CopyLogits() {
  std::map<const float*, std::shared_ptr<const std::vector<float>>> copies;
  for (auto& [id, entry] : entries_) {
    if (!entry.task || entry.task->copy) continue;
    const std::span<const float> logits = entry.task->logits;
    auto& copy = copies[logits.data()];
    if (!copy) copy = std::make_shared<std::vector<float>>(logits.begin(), logits.end());
    entry.task = Task{
        .decoder = entry.task->decoder, .logits = *copy, .copy = copy, .cost = entry.task->cost};
  }
}

}  // namespace kvkeep
