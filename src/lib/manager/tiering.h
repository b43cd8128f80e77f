// Everything below the pool, as the engine's loop sees it: tenants' secrets, the RAM tier, and the
// moves to and from slow tiers. For the engine's thread, apart from ErasureEpoch,
// ReplaceSecrets, and what Lookups offers to any thread.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/engine.h"
#include "lib/cache/kv_cache.h"
#include "lib/manager/erasures.h"
#include "lib/manager/lookups.h"
#include "lib/manager/restorer.h"
#include "lib/manager/slow_tier.h"
#include "lib/schedule/job.h"
#include "lib/store/backends.h"

namespace kvkeep {

class Tiering {
 public:
  // Both are called from any thread.
  struct Hooks {
    std::function<void()> wake;
    Keyring::RetireListener on_retire;  // Must lead to Retire, on the engine's thread.
  };

  Tiering(const ModelInfo& info, const EngineOptions& options, TierBackends backends,
          KvCache& cache, const Pages& pages, Hooks hooks);

  // Finishes erasures and writes out what the tiers still lack, as far as their health allows.
  ~Tiering();

  Lookups& lookups() { return lookups_; }
  uint64_t ErasureEpoch(std::string_view tenant) const;

  // A job's life. It stays at one address from Add to Remove.
  void Add(Job& job, Lookup lookup);
  void AddFork(const Job& parent, Job& fork);
  void OnComputed(const Job& job, int32_t first_position);
  void OnPreempted(Job& job);
  void Remove(Job& job);

  // The two halves of a step's work, around admission.
  void BeginStep(Instant now);
  void StartLoads(std::span<Job* const> running, Instant now);
  void ObserveStep(int32_t tokens, Seconds time) { restorer_.ObserveStep(tokens, time); }

  // When BeginStep has work again, if nothing wakes the engine before.
  std::optional<Instant> NextDeadline(Instant now) const;

  // Drops an owner's blocks here, and has the slow tiers delete theirs.
  void Retire(const Owner& owner);
  // The start of an erasure: of every tenant, if none is named. Returns the owners to retire.
  std::vector<std::shared_ptr<const Owner>> ReplaceSecrets(
      const std::optional<std::string>& tenant);
  Erasures& erasures() { return erasures_; }
  // Waits for the erasures that a tier has not finished: for kErasureWait while it is at work on
  // them, and for `patience` while it fails.
  Status FinishErasures(std::chrono::milliseconds patience);

  // Empties the pool's cache and RAM.
  void ResetMemory();

  // "pool" and the tiers that are on, the fastest first.
  std::vector<std::string> Names() const;
  // The first of those that has the block. It does not count as a use.
  std::optional<size_t> Peek(const BlockKey& key, const Lookup& lookup) const;

  std::map<std::string, int32_t> RestoredTokens(const Job& job) const;
  int64_t swaps() const { return swaps_; }
  std::vector<TierStats> stats() const;

 private:
  struct Client {
    Job* job;
    Lookup lookup;
  };

  void Touch(const Client& client);
  void OnRestored(Lookup& lookup, const NeededBlock& block);
  void OnUnpublish(BlockId id, Departure why);
  Status FinishErasuresIn(SlowTier& tier, Instant start, std::chrono::milliseconds patience);
  // `index` is the block's place in its sequence, or the first one's.
  void Offer(Lookup& lookup, const BlockKey& key, int32_t index);
  void OfferBlocks(Lookup& lookup, std::span<const Digest> chain_keys, int32_t index = 0);

  const std::chrono::milliseconds timeout_;
  const std::chrono::milliseconds ttl_;
  KvCache& cache_;
  const Pages& pages_;
  Keyring keyring_;
  const std::unique_ptr<ErasureLedger> ledger_;
  const TierContext context_;
  const std::unique_ptr<RamStore> ram_;
  TierStats ram_stats_{.name = "ram"};
  const std::vector<std::unique_ptr<SlowTier>> tiers_;
  Lookups lookups_;
  Restorer restorer_;
  Erasures erasures_;
  std::map<RequestId, Client> clients_;
  Instant next_upkeep_;
  int64_t swaps_ = 0;
  bool gave_up_erasing_ = false;
};

}  // namespace kvkeep
