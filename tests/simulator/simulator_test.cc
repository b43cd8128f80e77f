// Runs KVKEEP_SEEDS seeds (default 400) from KVKEEP_FIRST_SEED (default 0).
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

TEST(Simulator, KeepsEveryPromise) {
  const uint32_t first = FromEnvironment("KVKEEP_FIRST_SEED", 0);
  const uint32_t seeds = FromEnvironment("KVKEEP_SEEDS", 400);
  Coverage coverage;
  for (uint32_t seed = first; seed < first + seeds && !HasFailure(); ++seed) {
    std::cerr << "\rseed " << seed << ' ';  // A broken invariant aborts.
    Simulate(seed, coverage);
  }
  if (HasFailure() || seeds < 400) return;
  EXPECT_EQ(coverage.size(), 16);
  for (const auto& [name, count] : coverage) {
    std::cout << count << ' ' << name << '\n';
    EXPECT_GT(count, 0) << name;
  }
}

}  // namespace
}  // namespace kvkeep
