// Belady's rule, which needs to know the future: the bound for a replay's other policies.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "lib/cache/eviction_policy.h"
#include "tools/replay/trace.h"

namespace kvkeep {

// Evicts the block whose next use is furthest away, and the deepest among equals. It must be given
// each of the trace's requests in turn, as one chain.
class OptimalPolicy final : public EvictionPolicy {
 public:
  explicit OptimalPolicy(const Trace& trace);

  void Add(std::span<const BlockId> chain, std::optional<BlockId> parent) override;
  void Remove(BlockId id, bool used) override;
  BlockId Victim() override;

 private:
  using Order = std::set<std::tuple<size_t, size_t, BlockId>>;  // By next use, then by depth.

  // For each block of each request, the next request that has it. Those to come first are last.
  std::vector<size_t> next_uses_;
  Order order_;
  std::vector<Order::iterator> places_;  // [block]
};

}  // namespace kvkeep
