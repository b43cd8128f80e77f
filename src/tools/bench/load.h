// Puts one step's load on a server, from the calling thread.
#pragma once

#include <atomic>
#include <functional>

#include "tools/bench/endpoint.h"
#include "tools/bench/run.h"
#include "tools/client/http_client.h"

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

// After a stop, `client` is fit only to be destroyed.
Step RunStep(const Endpoint& endpoint, HttpClient& client, const WorkloadSettings& workload,
             const Load& load, const Control& control);

}  // namespace kvkeep::bench
