// How a KvManager is set up: its options, and the opening of the stores that they name.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "kvkeep/executor.h"
#include "kvkeep/tiers.h"
#include "lib/cache/checkpoint.h"
#include "lib/cache/eviction_policy.h"
#include "lib/store/backends.h"

namespace kvkeep {

class KvEventSink;

// How much is remembered of blocks that may be gone.
struct HistoryLimits {
  // For the reasons of misses, and as much again for prompts' scores. 0 records nothing.
  int64_t prompt_bytes = int64_t{32} << 20;
  size_t evicted_keys = kDefaultEvictedKeys;  // For the learned policy.
};

// EngineOptions says what these mean.
struct KvManagerOptions {
  int64_t kv_cache_bytes = 0;
  bool enable_prefix_caching = true;
  TierOptions tiers;
  std::chrono::milliseconds cache_ttl{0};
  std::map<std::string, int64_t> cache_quota_bytes;
  std::string numerics_id;
  std::function<void(std::string_view)> on_notice;
  double max_retained_share = 0.5;
  bool evict_by_lru = false;
  HistoryLimits history;
  // As in StateOptions.
  CheckpointRule checkpoint_rule = CheckpointRule::kDefault;
  bool steps_can_abort = false;
  KvEventSink* kv_event_sink = nullptr;
};

// Takes the fields that EngineOptions and PagedCacheOptions have in common.
template <typename Options>
KvManagerOptions CommonOptionsOf(const Options& options) {
  return {.kv_cache_bytes = options.kv_cache_bytes,
          .enable_prefix_caching = options.enable_prefix_caching,
          .tiers = options.tiers,
          .cache_ttl = options.cache_ttl,
          .cache_quota_bytes = options.cache_quota_bytes,
          .numerics_id = options.numerics_id,
          .on_notice = options.on_notice};
}

// Checks the options, and opens the stores that they name.
Result<TierBackends> OpenTiers(const ModelInfo& info, const KvManagerOptions& options);

// Makes this process quantise as its stores' blocks were quantised. If a store has other KV
// constants for the model, they are offered to `adopt`, which puts them in `info` or fails. Every
// store then keeps those of `info` beside its blocks.
void ShareKvConstants(const ModelInfo& info, const KvManagerOptions& options,
                      TierBackends& backends, const std::function<Status(std::string_view)>& adopt);

// The fingerprint under which blocks are named: the adopted one, or else the model's own.
inline const std::string& ServedNumericsId(const ModelInfo& info, const KvManagerOptions& options) {
  return options.numerics_id.empty() ? info.numerics_id : options.numerics_id;
}

}  // namespace kvkeep
