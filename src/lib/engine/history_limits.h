// How much an engine remembers of blocks that it may no longer have. Both memories fill with
// traffic, so beside a small cache they are small: its memory then levels off early and low.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kvkeep/engine.h"
#include "lib/cache/eviction_policy.h"

namespace kvkeep {

struct HistoryLimits {
  int64_t prompt_bytes = int64_t{32} << 20;   // For the reasons of misses.
  size_t evicted_keys = kDefaultEvictedKeys;  // For the learned policy.
};

// The whole of each where pool, RAM and disk hold 512 MiB together. Below that they shrink in
// proportion, down to a 32nd.
inline HistoryLimits HistoryLimitsFor(const EngineOptions& options) {
  constexpr int64_t kWholeMib = 512;
  const int64_t disk_bytes = options.tiers.disk_directory.empty() ? 0 : options.tiers.disk_bytes;
  const int64_t mib = std::clamp<int64_t>(
      (options.kv_cache_bytes >> 20) + (options.tiers.ram_bytes >> 20) + (disk_bytes >> 20),
      kWholeMib / 32, kWholeMib);
  const HistoryLimits whole;
  return {.prompt_bytes = whole.prompt_bytes * mib / kWholeMib,
          .evicted_keys = whole.evicted_keys * mib / kWholeMib};
}

}  // namespace kvkeep
