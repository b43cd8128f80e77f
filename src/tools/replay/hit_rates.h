// A trace's hit rates on the real block pool and eviction policy, with no model and no scheduler.
// Requests run one at a time. Each hits its longest run of leading blocks that any tier has, all
// its blocks then become cached, and the pool evicts down to its capacity. As in a server, RAM
// takes what the pool evicts, and the disk is written through.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "tools/replay/trace.h"

namespace kvkeep {

enum class ReplayPolicy { kLru, kDefault, kOptimal };

inline constexpr std::array<std::string_view, 3> kReplayPolicyNames = {"lru", "default", "optimal"};

// A count for each tier.
struct ByTier {
  int64_t pool = 0;
  int64_t ram = 0;
  int64_t disk = 0;

  int64_t total() const { return pool + ram + disk; }
};

// What computing a prompt's first so many tokens costs, in any one unit.
using PrefillCost = std::function<double(int32_t tokens)>;

// A token costs 1 + depth / kDoublingDepthTokens.
double TypicalPrefillCost(int32_t tokens);

struct HitRate {
  ReplayPolicy policy = ReplayPolicy::kDefault;
  ByTier capacity_blocks;
  int64_t hit_tokens = 0;
  double compute_saved = 0;  // A share of what all prompts cost.
  // These two say nothing of kOptimal, which takes all tiers for one cache.
  ByTier tier_hit_tokens;
  int64_t written_blocks = 0;  // To the disk.
};

struct HitRates {
  double ShareOf(int64_t tokens) const {
    return input_tokens > 0 ? static_cast<double>(tokens) / static_cast<double>(input_tokens) : 0;
  }

  std::vector<ReplayPolicy> policies;
  std::vector<HitRate> results;  // For each capacity in turn, that of every policy.
  int64_t input_tokens = 0;
  int64_t unlimited_hit_tokens = 0;  // With a cache that never evicts.
};

// Of a request whose first `blocks` are cached.
int32_t HitTokensOf(const Trace& trace, const TraceRequest& request, int64_t blocks);

HitRate ReplayHitRate(const Trace& trace, ReplayPolicy policy, ByTier capacity_blocks,
                      const PrefillCost& cost = TypicalPrefillCost);

HitRates ReplayHitRates(const Trace& trace, std::span<const ReplayPolicy> policies,
                        std::span<const ByTier> capacities,
                        const PrefillCost& cost = TypicalPrefillCost);

// Powers of two, up to the number of distinct blocks in the trace.
std::vector<int64_t> DefaultCapacities(const Trace& trace);

}  // namespace kvkeep
