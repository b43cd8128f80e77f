// Chooses a replica for each request, knowing only what a proxy would: where it has sent which
// prefixes, and which requests are still open. Not thread-safe.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "tools/replay/trace.h"

namespace kvkeep::sim {

enum class Routing { kRandom, kPrefixAware };

class Router {
 public:
  Router(Routing routing, int32_t replicas, const Trace& trace);

  // The request is open there until Close.
  int32_t Route(const TraceRequest& request);
  void Close(int32_t replica) { --loads_[replica].open; }

 private:
  struct Load {
    int64_t open = 0;
    int64_t sent_tokens = 0;
  };

  int32_t ByPrefix(const TraceRequest& request) const;

  const Routing routing_;
  const int32_t block_tokens_;
  std::mt19937 random_{1};         // NOLINT(bugprone-random-generator-seed)
  std::vector<Load> loads_;        // [replica]
  std::vector<uint64_t> sent_to_;  // [block] A bit for each replica.
};

}  // namespace kvkeep::sim
