// Decides, for each group that still has a prefix to get through, whether to load it from the tiers
// or compute it, and gives a load up as soon as computing would have been quicker. For the
// manager's owner.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "lib/manager/restore.h"

namespace kvkeep {

class Restorer {
 public:
  Restorer(KvCache& cache, const Pages& pages, Tiers& tiers)
      : layout_(cache.layout()), pool_(cache.pool()), pages_(pages), tiers_(tiers) {}

  // A step of `tokens` took this long.
  void ObserveStep(int32_t tokens, Seconds time);

  // Marks the group as loading if it has to wait, for a load of its own or for another's load of
  // the same blocks. It must stay until the load is finished or abandoned.
  void Start(SequenceGroup& group, Instant now);

  // Ends loads that are complete or late. Their groups adopt what has arrived.
  void FinishDue(Instant now);

  void Abandon(SequenceGroup& group);

  // When the next load is late, unless more of it arrives first.
  Instant NextDeadline(Instant now) const;

  // The swapped-out groups that have had a block back from a tier.
  int64_t swaps() const { return swaps_; }

 private:
  struct Plan {
    std::vector<NeededBlock> blocks;
    Seconds saves{0};
  };

  struct Pending {
    SequenceGroup* group;
    std::vector<BlockKey> keys;  // Its entries in loading_keys_.
    std::unique_ptr<Restore> restore;
  };

  void StartStage(SequenceGroup& group, Instant now);
  Plan PlanFrom(const SequenceGroup& group, const std::vector<SlowTier*>& tiers) const;
  Plan PlanWorthwhile(SequenceGroup& group, Instant now);
  int64_t BytesToHold(const Plan& plan) const;
  void Finish(Pending& pending, Instant now);
  void OnArrival(TierState& state, const NeededBlock& block);

  const Layout& layout_;
  BlockPool& pool_;
  const Pages& pages_;
  Tiers& tiers_;
  std::optional<Seconds> compute_per_token_;
  std::map<uint64_t, Pending> pending_;  // By group.
  KeySet loading_keys_;                  // On their way from a slow tier, so none is read twice.
  int64_t swaps_ = 0;
};

}  // namespace kvkeep
