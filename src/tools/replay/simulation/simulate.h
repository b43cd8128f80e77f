// Plays a trace on a deployment. The same input gives the same result.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kvkeep/result.h"
#include "lib/base/instant.h"
#include "tools/replay/prices.h"
#include "tools/replay/simulation/deployment.h"
#include "tools/replay/simulation/router.h"
#include "tools/replay/trace.h"

namespace kvkeep::sim {

// The most memory that the stand-ins for pools and tiers may take together.
inline constexpr int64_t kMaxSimulationBytes = int64_t{4} << 30;

struct Run {
  // For each request that fits the model's context. One that was refused waits for ever.
  std::vector<double> ttft_seconds;
  int64_t too_long = 0;  // For the model.
  int64_t refused = 0;   // By the queue's bounds, or as too long for the pool.
  int64_t preemptions = 0;
  TokenCounts tokens;  // Of the requests that were served.
};

Result<Run> Simulate(const Trace& trace, const Deployment& deployment, Routing routing);

// The smallest pool for each replica, to within 3%, at which the p95 TTFT is within `target`. It
// assumes that more memory never hurts. Nothing if the target is missed with room for everything.
Result<std::optional<int64_t>> SmallestPoolBytes(const Trace& trace, Deployment deployment,
                                                 Routing routing, Seconds target);

}  // namespace kvkeep::sim
