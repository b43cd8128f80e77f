// Runs each simulation on KVKEEP_SEEDS seeds from KVKEEP_FIRST_SEED (default 0).
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include "simulator/simulation.h"

namespace kvkeep {
namespace {

uint32_t FromEnvironment(const char* name, uint32_t fallback) {
  const char* value = std::getenv(name);
  return value == nullptr ? fallback : static_cast<uint32_t>(std::stoul(value));
}

// A run of `default_seeds` or more must reach each of `things_covered` things.
void RunSeeds(void (*simulate)(uint32_t, Coverage&), uint32_t default_seeds,
              size_t things_covered) {
  const uint32_t first = FromEnvironment("KVKEEP_FIRST_SEED", 0);
  const uint32_t seeds = FromEnvironment("KVKEEP_SEEDS", default_seeds);
  Coverage coverage;
  for (uint32_t seed = first; seed < first + seeds && !testing::Test::HasFailure(); ++seed) {
    std::cerr << "\rseed " << seed << ' ';  // A broken invariant aborts.
    simulate(seed, coverage);
  }
  if (testing::Test::HasFailure() || seeds < default_seeds) return;
  EXPECT_EQ(coverage.size(), things_covered);
  for (const auto& [name, count] : coverage) {
    std::cout << count << ' ' << name << '\n';
    EXPECT_GT(count, 0) << name;
  }
}

TEST(Simulator, EngineKeepsEveryPromise) { RunSeeds(SimulateEngine, 400, 52); }

TEST(Simulator, PagedCacheKeepsEveryPromise) { RunSeeds(SimulatePagedCache, 100, 30); }

}  // namespace
}  // namespace kvkeep
