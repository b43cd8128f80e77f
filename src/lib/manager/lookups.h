// Finds out, before a request is queued, whose blocks it uses and which of them the remote tier
// has. That tier is asked on threads of its own, and a request waits for it no longer than the
// timeout.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kvkeep/engine.h"
#include "lib/cache/sequence.h"
#include "lib/manager/bound_rules.h"
#include "lib/manager/lookup.h"
#include "lib/manager/slow_tier.h"

namespace kvkeep {

class Lookups {
 public:
  // It borrows the context and the tiers.
  Lookups(const ModelInfo& info, const EngineOptions& options, const TierContext& context,
          const std::vector<SlowTier*>& tiers, const TierBackends& backends);

  // From any thread. It does not wait.
  Lookup Start(const Request& request, Recency recency = Recency::kRenew);

  // From any thread. Requests that were received before now must leave nothing behind, even if they
  // are not here yet. With no name, that goes for every tenant.
  void NoteErasure(const std::optional<Digest>& tenant_name);

  // From any thread. Learns of an erasure by another server, and waits no longer than the timeout.
  void RecheckSecret(std::string_view tenant);

  // The rest is for the engine's thread. Call Finish once, when DueAt has come or at a cancel.
  Instant DueAt(const Lookup& lookup) const;
  void Finish(Lookup& lookup, Instant now);

  // Has the remote tier count a prompt's blocks as used, the first as the latest. It does not wait.
  void Renew(const Lookup& lookup, std::span<const Digest> chain_keys);

  // Nothing if the request must share no blocks.
  std::optional<CacheScope> ScopeOf(const Lookup& lookup, std::string_view cache_salt) const;

 private:
  void Ask(RemoteProbe& probe, const Digest& tenant_name, std::span<const Token> prompt,
           std::string_view cache_salt, const DropSchedule& schedule, Deadline deadline,
           Recency recency) const;

  const Layout layout_;
  const Digest model_key_;
  const BoundRules bounds_;
  const bool enable_prefix_caching_;
  const std::chrono::milliseconds timeout_;
  const TierContext& context_;
  SlowTier* remote_ = nullptr;
  mutable std::mutex mutex_;  // For the next two.
  std::map<Digest, Instant> erased_at_;
  Instant all_erased_at_ = Instant::min();
  Instant quiet_until_ = Instant::min();  // About leases that have run out.
  std::unique_ptr<TaskQueue> queue_;      // Last, so that its tasks end first.
};

}  // namespace kvkeep
