#include "tools/replay/optimal_policy.h"

#include <utility>

#include "lib/base/check.h"
#include "lib/cache/id_list.h"

namespace kvkeep {

OptimalPolicy::OptimalPolicy(const Trace& trace) {
  std::vector<size_t> next_use(trace.num_blocks, SIZE_MAX);
  for (size_t request = trace.requests.size(); request-- > 0;) {
    for (const TraceBlock block : trace.requests[request].blocks) {
      next_uses_.push_back(std::exchange(next_use[block], request));
    }
  }
}

void OptimalPolicy::Add(std::span<const BlockId> chain, std::optional<BlockId> /*parent*/) {
  KVKEEP_CHECK(chain.size() <= next_uses_.size());
  size_t depth = chain.size();
  for (const BlockId id : chain) {
    GrowTo(places_, Index(id)) = order_.emplace(next_uses_.back(), --depth, id).first;
    next_uses_.pop_back();
  }
}

void OptimalPolicy::Remove(BlockId id, bool /*used*/) { order_.erase(places_[Index(id)]); }

BlockId OptimalPolicy::Victim() { return std::get<BlockId>(*order_.rbegin()); }

}  // namespace kvkeep
