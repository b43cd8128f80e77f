// An engine's side of the TierPolicy: it tells the policy of each request, queues what a full disk
// should still take, and keeps what is learned over a restart. For the manager's owner.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "lib/manager/tiers.h"
#include "lib/policy/tier_policy.h"
#include "lib/store/learned_state.h"

namespace kvkeep {

class Eviction {
 public:
  // Borrows the cache and the tiers, which have no block yet but the disk's, and gives them the
  // policy. With `evict_by_lru` they stay as they are, and the rest does nothing.
  Eviction(const ModelInfo& info, const KvManagerOptions& options, const TierBackends& backends,
           KvCache& cache, Tiers& tiers);

  void Begin(const SequenceGroup& group, Instant now);
  // It is swapped out, and still under way, now with its reply so far.
  void Suspend(SequenceGroup& group, Instant now);
  void End(SequenceGroup& group, ReplyEnding ending, Instant now);

  void Poll(Instant now);

 private:
  using IndexedKeys = std::vector<std::pair<int32_t, BlockKey>>;

  std::span<const uint64_t> HashesOf(const IndexedKeys& keys);
  void WriteFirst(TierState& state, const IndexedKeys& keys, size_t count);

  const BlockPool& pool_;
  Tiers& tiers_;
  const int32_t num_groups_;
  const bool sees_all_;  // Every layer, all earlier tokens.
  std::shared_ptr<TierPolicy> policy_;
  std::deque<LearnedState> learned_;
  int64_t lost_writes_ = 0;
  std::vector<uint64_t> hashes_;
};

}  // namespace kvkeep
