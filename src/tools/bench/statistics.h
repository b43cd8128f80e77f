// From the samples of a step to its summary.
#pragma once

#include <span>
#include <vector>

#include "tools/bench/run.h"

namespace kvkeep::bench {

// By nearest rank, so each is a value that was measured.
Percentiles PercentilesOf(std::vector<double> values);

// Fills in all but `failures`, whose messages the samples do not have.
Summary Summarize(std::span<const Sample> samples, double duration_s);

}  // namespace kvkeep::bench
