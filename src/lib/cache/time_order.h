// Blocks in order of a time, and among equal times in order of insertion. Blocks that share a time,
// as all of one request's do, share one node of a tree, so each operation on the newest time or on
// a block that is present takes constant time.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "lib/base/instant.h"
#include "lib/cache/block.h"
#include "lib/cache/id_list.h"

namespace kvkeep {

class TimeOrder {
 public:
  using Runs = std::map<Instant, IdList>;

  // Orders may share these, as long as a block is in only one of them.
  struct Nodes {
    Instant time(BlockId id) const { return runs[Index(id)]->first; }

    std::vector<IdList::Link> links;
    std::vector<Runs::iterator> runs;
  };

  explicit TimeOrder(Nodes& nodes) : nodes_(nodes) {}

  bool empty() const { return runs_.empty(); }
  BlockId front() const { return BlockId{runs_.begin()->second.front()}; }
  bool HasBefore(Instant time) const { return !empty() && runs_.begin()->first < time; }

  void Insert(BlockId id, Instant time) {
    const bool is_newest = !empty() && runs_.rbegin()->first == time;
    const auto run = is_newest ? --runs_.end() : runs_.try_emplace(runs_.end(), time);
    run->second.PushBack(nodes_.links, Index(id));
    GrowTo(nodes_.runs, Index(id)) = run;
  }

  void Remove(BlockId id) {
    const auto run = nodes_.runs[Index(id)];
    run->second.Remove(nodes_.links, Index(id));
    if (run->second.empty()) runs_.erase(run);
  }

 private:
  Nodes& nodes_;
  Runs runs_;
};

}  // namespace kvkeep
