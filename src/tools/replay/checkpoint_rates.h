// A trace's hit rates for a model with recurrent state, whose hits end only at checkpoints.
// Requests run one at a time through the real KvManager, with no memory behind its pool and no
// scheduler.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kvkeep/result.h"
#include "lib/cache/checkpoint.h"
#include "tools/replay/hit_rates.h"
#include "tools/replay/simulation/deployment.h"
#include "tools/replay/trace.h"

namespace kvkeep {

// The server's own, and its two baselines. "Every block" means each of the trace's.
inline constexpr std::array kCheckpointRules = {
    CheckpointRule::kDefault, CheckpointRule::kEveryBlock, CheckpointRule::kRequestEnd};

struct CheckpointRate {
  CheckpointRule rule = CheckpointRule::kDefault;
  ReplayPolicy policy = ReplayPolicy::kDefault;
  int64_t hit_tokens = 0;
};

struct CheckpointRates {
  sim::Pool pool;
  std::vector<CheckpointRate> results;  // For each rule in turn, that of every policy.
  int64_t too_long = 0;                 // Requests, for the model or the pool. They are misses.
};

// Errors name the program's flags. The optimal policy is one.
Result<CheckpointRates> ReplayCheckpoints(const Trace& trace, const sim::Pool& pool,
                                          std::span<const ReplayPolicy> policies);

}  // namespace kvkeep
