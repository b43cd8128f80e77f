// A whole run against a server: one step, or the steps of a sweep. Blocks.
#pragma once

#include "kvkeep/result.h"
#include "tools/bench/endpoint.h"
#include "tools/bench/load.h"
#include "tools/bench/run.h"

namespace kvkeep::bench {

// Fails only before the load begins. From then on, failed requests are part of the result.
Result<Run> Measure(const EndpointOptions& options, const Settings& settings,
                    const Control& control);

}  // namespace kvkeep::bench
