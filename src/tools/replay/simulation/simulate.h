// Plays a trace on a deployment, and compares ways to route it. The same input gives the same
// result.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kvkeep/result.h"
#include "lib/base/instant.h"
#include "tools/replay/simulation/deployment.h"
#include "tools/replay/simulation/router.h"
#include "tools/replay/trace.h"

namespace kvkeep::sim {

// The most memory that the stand-ins for pools and tiers may take together.
inline constexpr int64_t kMaxSimulationBytes = int64_t{4} << 30;

struct TokenCounts {
  int64_t input = 0;
  int64_t cached = 0;  // Those of the input that were hits.
  int64_t output = 0;
};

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

struct Scenario {
  Routing routing = Routing::kRandom;
  int64_t shared_bytes = 0;
  Run run;
  std::optional<int64_t> smallest_pool_bytes;  // If there is a target, and a pool that meets it.
};

// All that `kvkeep replay` simulates for one deployment.
struct Study {
  Deployment deployment;
  std::optional<Seconds> ttft_target;
  bool shared_is_example = false;
  std::vector<Scenario> scenarios;
  std::vector<double> recorded_ttft_seconds;  // If the trace is a request log.
};

// One replica is one scenario. More are compared under each routing, without and with a shared
// tier.
Result<Study> RunStudy(const Trace& trace, const Deployment& deployment,
                       std::optional<Seconds> ttft_target);

}  // namespace kvkeep::sim
