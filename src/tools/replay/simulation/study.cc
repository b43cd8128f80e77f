#include "tools/replay/simulation/study.h"

#include <algorithm>
#include <utility>

namespace kvkeep::sim {
namespace {

// Where none is given, the shared tier is this many times all the replicas' pools.
constexpr int64_t kExampleSharedPools = 4;

std::vector<Scenario> ScenariosFor(const Deployment& deployment) {
  if (deployment.replicas == 1) return {{.shared_bytes = deployment.shared_bytes}};
  const int64_t shared_bytes = deployment.shared_bytes > 0
                                   ? deployment.shared_bytes
                                   : kExampleSharedPools * deployment.replicas *
                                         std::min(deployment.pool_bytes, int64_t{1} << 46);
  return {{Routing::kRandom, 0},
          {Routing::kPrefixAware, 0},
          {Routing::kRandom, shared_bytes},
          {Routing::kPrefixAware, shared_bytes}};
}

}  // namespace

Result<Study> RunStudy(const Trace& trace, const Deployment& deployment,
                       std::optional<Seconds> ttft_target) {
  Study study{.deployment = deployment,
              .ttft_target = ttft_target,
              .shared_is_example = deployment.replicas > 1 && deployment.shared_bytes == 0,
              .scenarios = ScenariosFor(deployment)};
  for (Scenario& scenario : study.scenarios) {
    Deployment variant = deployment;
    variant.shared_bytes = scenario.shared_bytes;
    Result<Run> run = Simulate(trace, variant, scenario.routing);
    if (!run) return Fail(run.error());
    scenario.run = std::move(*run);
    if (!ttft_target) continue;
    const auto smallest = SmallestPoolBytes(trace, variant, scenario.routing, *ttft_target);
    if (!smallest) return Fail(smallest.error());
    scenario.smallest_pool_bytes = *smallest;
  }
  for (const TraceRequest& request : trace.requests) {
    if (request.recorded_ttft_seconds) {
      study.recorded_ttft_seconds.push_back(*request.recorded_ttft_seconds);
    }
  }
  return study;
}

}  // namespace kvkeep::sim
