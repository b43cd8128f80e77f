// Finds the cliff: where TTFT jumps as one setting rises.
#pragma once

#include <optional>

#include "tools/bench/run.h"

namespace kvkeep::bench {

inline constexpr int kCliffFactor = 3;
inline constexpr int kMinCliffRiseMs = 10;

// The TTFT that a sweep watches: the warm one, unless the workload has no warm requests.
const Percentiles& WatchedTtft(const Run& run, const Step& step);

// The cliff comes before the first step from which the watched p95 stays at kCliffFactor times the
// best earlier one, and kMinCliffRiseMs above it. Where over 5% of requests failed, p95 is
// infinite.
std::optional<Cliff> FindCliff(const Run& run);

// The value for the next step, or none if the sweep is over. `run` has one step or more. Without
// listed values, it doubles until two steps lie past a cliff, and then halves the gap twice.
std::optional<double> NextSweepValue(const Settings& settings, const Run& run);

}  // namespace kvkeep::bench
