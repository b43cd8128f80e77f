#include "lib/store/remote/key_scan.h"

#include <chrono>
#include <vector>

namespace kvkeep::remote {

Result<bool> KeyScan::Continue(Servers& servers, Deadline deadline, const Handler& handler) {
  const Deadline start = std::chrono::steady_clock::now();
  const Deadline pause_at =
      pace_ == Pace::kInSlices ? start + (deadline - start) / 4 : Deadline::max();
  const Status status = Scan(servers, pause_at, deadline, handler);
  // A server that failed early on was not merely slow. It may restart, which voids its cursor.
  if (!status && std::chrono::steady_clock::now() < start + (deadline - start) / 2)
    cursors_.clear();
  return status.map([&] { return cursors_.empty(); });
}

Status KeyScan::Scan(Servers& servers, Deadline pause_at, Deadline deadline,
                     const Handler& handler) {
  const Result<std::set<Endpoint>> primaries = FindPrimaries(servers, deadline);
  if (!primaries) return Fail(primaries.error());
  // A node that was replaced since the last call has left its keys to another.
  const auto is_gone = [&](const auto& entry) { return !primaries->contains(entry.first); };
  if (std::erase_if(cursors_, is_gone) > 0 || cursors_.empty()) {
    for (const Endpoint& node : *primaries) cursors_[node] = "0";
  }
  std::set<Endpoint> nodes;
  for (const auto& [node, cursor] : cursors_) nodes.insert(node);
  Status status;
  do {
    Status step = Step(servers, nodes, deadline, handler);
    if (status) status = std::move(step);
  } while (!nodes.empty() && std::chrono::steady_clock::now() < pause_at);
  return status;
}

Status KeyScan::Step(Servers& servers, std::set<Endpoint>& nodes, Deadline deadline,
                     const Handler& handler) {
  std::vector<Command> scans;
  for (const Endpoint& node : std::exchange(nodes, {})) {
    scans.push_back(
        {.node = node,
         .head = Encode({"SCAN", cursors_.at(node), "MATCH", prefix_ + "*", "COUNT", "1000"})});
  }
  std::map<Endpoint, std::string> next_cursors;
  std::vector<std::string> keys;
  // Half of the time, so that a stalled node leaves some for the keys that the others found.
  const Deadline now = std::chrono::steady_clock::now();
  const Deadline scan_deadline = scans.size() > 1 ? now + (deadline - now) / 2 : deadline;
  Status scanned = RunBatch(servers, scans, scan_deadline, [&](size_t i, const Reply& page) {
    if (page.elements.size() != 2 || page.elements[0].text.empty()) return false;
    next_cursors[*scans[i].node] = page.elements[0].text;
    for (const Reply& key : page.elements[1].elements) {
      if (key.text.starts_with(prefix_)) keys.emplace_back(key.text);
    }
    return true;
  });
  if (Status handled = keys.empty() ? Status() : handler(keys); !handled) return handled;
  for (auto& [node, cursor] : next_cursors) {
    if (cursor == "0") {
      cursors_.erase(node);
    } else {
      cursors_[node] = std::move(cursor);
      nodes.insert(node);
    }
  }
  return scanned;
}

}  // namespace kvkeep::remote
