// Puts a load on a server and measures it: one step, or the steps of a sweep. It all runs on the
// calling thread, and blocks.
#pragma once

#include <atomic>
#include <functional>

#include "kvkeep/result.h"
#include "tools/bench/endpoint.h"
#include "tools/bench/run.h"

namespace kvkeep::bench {

struct Progress {
  Load load;
  int32_t ended = 0;
  int32_t failed = 0;
};

struct Control {
  const std::atomic<bool>* stop;  // Once it is set, requests that have not ended are left out.
  std::function<void(const Progress&)> on_progress;  // At a step's start and end, and now and then.
};

// Fails only before the load begins. From then on, failed requests are part of the result.
Result<Run> Measure(const EndpointOptions& options, const Settings& settings,
                    const Control& control);

}  // namespace kvkeep::bench
