// The simulations that `kvkeep replay` runs for one deployment, and their figures. Plain values.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kvkeep/result.h"
#include "lib/base/instant.h"
#include "tools/replay/simulation/deployment.h"
#include "tools/replay/simulation/simulate.h"
#include "tools/replay/trace.h"

namespace kvkeep::sim {

struct Scenario {
  Routing routing = Routing::kRandom;
  int64_t shared_bytes = 0;
  Run run;
  std::optional<int64_t> smallest_pool_bytes;  // If there is a target, and a pool that meets it.
};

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
