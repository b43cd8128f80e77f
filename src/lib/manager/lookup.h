// Finds out, before a prompt gets a sequence, whose blocks it may use and which of them the remote
// tier has. That tier is asked on a queue of its own, and is waited for no longer than the timeout.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/manager/tiers.h"

namespace kvkeep {

// A prompt, and all else that its blocks' keys depend on. Request says what the fields mean.
struct PrefixQuery {
  std::vector<Token> tokens;
  std::string tenant;
  std::string cache_salt;
  DropSchedule schedule;
  std::vector<int32_t> resume_points;
  std::optional<Instant> received_at;
};

// A look-up under way. It may be finished early, as at a cancel, and the remote tier then misses.
struct Lookup {
  // An I/O thread fills it in, and then sets `done`. It may outlive the look-up.
  struct RemoteProbe {
    Instant deadline;
    Seconds time_left{0};
    KeySet keys;
    std::atomic<bool> done = false;
  };

  // When there is no more to wait for. The manager's `wake` says that this has moved.
  Instant due_at() const { return probe && !probe->done ? probe->deadline : Instant::min(); }

  PrefixQuery query;
  Instant received_at;
  Digest tenant_name{};
  std::shared_ptr<RemoteProbe> probe;  // Null if no remote tier can be asked.
};

class Lookups {
 public:
  Lookups(const ModelInfo& info, const KvManagerOptions& options, const Tiers& tiers,
          const TierBackends& backends);

  // From any thread. It does not wait.
  Lookup Start(PrefixQuery query, Recency recency);

  // From any thread. Learns of an erasure by another server, and waits no longer than the timeout.
  void RecheckSecret(std::string_view tenant);

  // The rest is for the manager's owner.
  TierState Finish(Lookup& lookup, Instant now);

  const Digest& model_key() const { return model_key_; }

  // Nothing if prefix caching is off.
  std::optional<CacheScope> ScopeOf(const TierState& state, std::string_view cache_salt) const;

  // Tells the remote tier that a group is done, where that changes what it evicts. It does not
  // wait.
  void Renew(const SequenceGroup& group);

 private:
  void Probe(const Lookup& lookup, Recency recency) const;

  const Layout layout_;
  const Digest model_key_;
  const bool enable_prefix_caching_;
  const std::chrono::milliseconds timeout_;
  const TierContext& context_;
  SlowTier* remote_ = nullptr;
  Instant quiet_until_ = Instant::min();  // About leases that have run out.
  std::unique_ptr<TaskQueue> queue_;      // Last, so that its tasks end first.
};

}  // namespace kvkeep
