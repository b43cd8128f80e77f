// Decides, for each job that still has a prefix to get through, whether to load it from the tiers
// or compute it, and gives a load up as soon as computing would have been quicker. For the engine's
// thread.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <unordered_set>
#include <vector>

#include "kvkeep/layout.h"
#include "lib/base/instant.h"
#include "lib/manager/lookup.h"
#include "lib/manager/restore.h"
#include "lib/schedule/job.h"

namespace kvkeep {

class Restorer {
 public:
  // Called for each block that has come into the pool from a tier.
  using ArrivalListener = std::function<void(Lookup&, const NeededBlock&)>;

  Restorer(const RestoreContext& context, const Layout& layout, std::vector<SlowTier*> tiers,
           ArrivalListener on_arrival);

  // A step of `tokens` took this long.
  void ObserveStep(int32_t tokens, Seconds time);

  // Marks the job as loading if it has to wait, for a load of its own or for another job's load of
  // the same blocks. The job and `lookup` must stay until the load is finished or abandoned.
  void Start(Job& job, Lookup& lookup, Instant now);

  // Ends loads that are complete or late. Their jobs adopt what has arrived.
  void FinishDue(Instant now);

  void Abandon(Job& job);

  // When the next load is late, unless more of it arrives first.
  std::optional<Instant> NextDeadline(Instant now) const;

 private:
  struct Plan {
    std::vector<NeededBlock> blocks;
    Seconds saves{0};
  };

  struct Pending {
    Job* job;
    Lookup* lookup;
    std::vector<BlockKey> keys;  // Its entries in loading_keys_.
    std::unique_ptr<Restore> restore;
  };

  void StartStage(Job& job, Lookup& lookup, Instant now);
  std::optional<NeededBlock> Locate(const BlockKey& key, const Lookup& lookup,
                                    const std::vector<SlowTier*>& tiers) const;
  Plan PlanFrom(const Sequence& sequence, const Lookup& lookup,
                const std::vector<SlowTier*>& tiers) const;
  Plan PlanWorthwhile(const Sequence& sequence, Lookup& lookup, Instant now);
  int64_t BytesToHold(const Plan& plan) const;
  void Finish(Pending& pending, Instant now);

  const RestoreContext context_;
  const Layout& layout_;
  const std::vector<SlowTier*> tiers_;
  const ArrivalListener on_arrival_;
  std::optional<Seconds> compute_per_token_;
  std::map<RequestId, Pending> pending_;
  std::unordered_set<BlockKey, DigestHash> loading_keys_;
};

}  // namespace kvkeep
