// A trace's hit rates on the real block pool, with no model and no scheduler. Requests run one at a
// time. Each hits its longest cached run of leading blocks, all its blocks then become cached, and
// the pool evicts down to its capacity.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "tools/replay/trace.h"

namespace kvkeep {

enum class ReplayPolicy { kLru, kDefault, kOptimal };

inline constexpr std::array<std::string_view, 3> kReplayPolicyNames = {"lru", "default", "optimal"};

struct HitRate {
  ReplayPolicy policy = ReplayPolicy::kDefault;
  int64_t capacity_blocks = 0;
  int64_t hit_tokens = 0;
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

int64_t ReplayHitTokens(const Trace& trace, ReplayPolicy policy, int64_t capacity_blocks);

HitRates ReplayHitRates(const Trace& trace, std::span<const ReplayPolicy> policies,
                        std::span<const int64_t> capacities);

// Powers of two, up to the number of distinct blocks in the trace.
std::vector<int64_t> DefaultCapacities(const Trace& trace);

}  // namespace kvkeep
