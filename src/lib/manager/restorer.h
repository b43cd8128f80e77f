// Decides, for each group that still has a prefix to get through, whether to load it from the tiers
// or compute it, and gives a load up as soon as computing would have been quicker. For the
// manager's owner.
//
// With recurrent state, a load saves nothing until all of it is there. So a group waits for one
// only as long as the timeout, and then races it: it computes, and jumps ahead if the load ends
// first.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "lib/manager/restore.h"

namespace kvkeep {

class Restorer {
 public:
  Restorer(KvCache& cache, Pages& pages, Tiers& tiers)
      : layout_(cache.layout()),
        pool_(cache.pool()),
        pages_(pages),
        tiers_(tiers),
        can_race_(layout_.has_state() && !cache.options().steps_can_abort) {}

  // At the start. What a disk has from an earlier run is likely to be asked for soon, so as much of
  // the pool as that would fill is made resident in the background.
  void PrefaultPool();

  // A step of `tokens` took this long.
  void ObserveStep(int32_t tokens, Seconds time);

  // Marks the group as loading if it has to wait, for a load of its own or for another's load of
  // the same blocks. It must stay until the load is finished or abandoned.
  void Start(SequenceGroup& group, Instant now);

  // Ends loads that are complete or late. Their groups adopt what has arrived.
  void FinishDue(Instant now);

  void Abandon(SequenceGroup& group);

  // For an erasure: leaves nothing of evicted blocks in the pages that loads have yet to fill.
  void ClearUnfilled();

  // Ends the loads that nobody waits for, since their room is needed. False if there were none.
  bool EndRaces(Instant now);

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
    int32_t end_tokens = 0;  // Of the prefix.
  };

  void StartStage(SequenceGroup& group, Instant now);
  Plan PlanFrom(const SequenceGroup& group, const std::vector<SlowTier*>& tiers) const;
  Plan PlanWorthwhile(SequenceGroup& group, Instant now);
  int64_t BytesToHold(const Plan& plan) const;
  Seconds CostOf(const Pending& pending, Instant now) const;
  void Finish(Pending& pending, Instant now);
  void OnArrival(TierState& state, const NeededBlock& block);

  const Layout& layout_;
  BlockPool& pool_;
  Pages& pages_;
  Tiers& tiers_;
  const bool can_race_;  // Not where a step may be open during a Poll.
  std::optional<Seconds> compute_per_token_;
  std::map<uint64_t, Pending> pending_;  // By group.
  // On their way from a slow tier, so none is read twice: the group that loads each.
  std::unordered_map<BlockKey, const SequenceGroup*, DigestHash> loading_keys_;
  int64_t swaps_ = 0;
};

}  // namespace kvkeep
