// Goes through the keys that have a prefix, on every primary. It keeps its place between calls, so
// that they get through a key space of any size. Not thread-safe.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "kvkeep/result.h"
#include "lib/store/remote/batch.h"

namespace kvkeep::remote {

class KeyScan {
 public:
  // A key may come twice. If this fails, its keys come again.
  using Handler = std::function<Status(std::span<const std::string> keys)>;

  enum class Pace {
    kToTheDeadline,  // And fails there.
    kInSlices,       // Pauses a quarter of the way to it, so that other work gets its turn.
  };

  KeyScan(std::string prefix, Pace pace) : prefix_(std::move(prefix)), pace_(pace) {}

  // Returns whether the pass is complete. The call after that starts another.
  Result<bool> Continue(Servers& servers, Deadline deadline, const Handler& handler);

 private:
  Status Scan(Servers& servers, Deadline pause_at, Deadline deadline, const Handler& handler);
  // Scans a little of each of `nodes`, and takes those that are done or have failed out of it.
  Status Step(Servers& servers, std::set<Endpoint>& nodes, Deadline deadline,
              const Handler& handler);

  std::string prefix_;
  Pace pace_;
  std::map<Endpoint, std::string> cursors_;  // Of the nodes that are not done.
};

}  // namespace kvkeep::remote
