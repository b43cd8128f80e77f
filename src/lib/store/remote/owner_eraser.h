// Deletes all the blocks of some owners, in one scan. A call that runs out of time is carried on by
// the next for the same owners. Thread-safe.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "kvkeep/result.h"
#include "lib/store/block_store.h"
#include "lib/store/remote/key_scan.h"

namespace kvkeep::remote {

class OwnerEraser {
 public:
  explicit OwnerEraser(Servers& servers) : servers_(servers) {}

  Status Erase(const std::set<OwnerTag>& owners, Deadline deadline);

 private:
  struct Pass {
    KeyScan scan;
    bool found_any = false;
  };

  Pass TakePass(const std::set<OwnerTag>& owners);

  Servers& servers_;
  std::mutex mutex_;
  std::map<std::set<OwnerTag>, Pass> interrupted_;
};

}  // namespace kvkeep::remote
