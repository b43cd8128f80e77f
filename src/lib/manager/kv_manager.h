// One model's KV cache, from the pool down to the slowest tier. Engine adds a scheduler to it, and
// PagedCache the kernels; every protocol that moves a block is written here, once.
//
//   StartLookup -> Allocate -> StartLoad -> (Reserve -> MapPages -> Commit -> Append)* -> Free
//
// It knows sequences and blocks, and nothing of jobs or priorities. Callers get only const views of
// its sequences and its pool, so they cannot change one and forget the tiers. Its parts are:
//
//   KvCache    the pool, and the sequences' block tables (lib/cache)
//   Tiers      where a block is, and its way down to RAM, disk and Valkey
//   Eviction   which blocks the pool, RAM and the disk keep
//   Lookups    whose blocks a prompt may use, and which of them the remote tier has
//   Restorer   the way back up, for as long as that beats computing
//   Eraser     tenants' secrets, and erasures that a tier has yet to finish
//   Explainer  the reasons of misses
//   EventFeed  KV events, if there is a sink for them (lib/events)
//
// It starts no thread: I/O runs on the backends' queues, and no step waits for it. Time is given to
// it, so the simulator runs this very code. One thread at a time, the owner, calls every method
// that does not say otherwise.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/cache/score_memo.h"
#include "lib/manager/eviction.h"
#include "lib/manager/explainer.h"
#include "lib/manager/lookup.h"
#include "lib/manager/restorer.h"
#include "lib/manager/sequence_group.h"
#include "lib/store/eraser.h"

namespace kvkeep {

class EventFeed;

class KvManager {
 public:
  struct Hooks {
    // Poll has work, or a look-up has ended. From any thread, and it must not call back.
    std::function<void()> wake;
    // Executor::RateBlocks. Only budgets need it.
    std::function<std::vector<float>(std::span<const PageTable>)> rate_blocks;
  };

  // Borrows `pages`, the memory behind the pool.
  KvManager(const ModelInfo& info, const KvManagerOptions& options, Pages& pages,
            TierBackends backends, Hooks hooks);

  // Frees every group, finishes erasures, and writes out what the tiers lack, if they are well.
  ~KvManager();

  // Look-up and load.

  // From any thread. It does not wait: hand the result on once its due_at() has come.
  Lookup StartLookup(PrefixQuery query, Recency recency = Recency::kRenew);

  // A group of one sequence, which holds no block yet. `id` is not in use. The group keeps its
  // address until Free.
  const SequenceGroup& Allocate(uint64_t id, Lookup lookup);

  // What the prompt would hit now. It changes nothing in the cache, nor its order of eviction.
  Explanation Explain(Lookup lookup);

  // Takes up the longest prefix that the pool has, which may have grown since the last call.
  void AdoptCachedPrefix(const SequenceGroup& group);

  // Starts to bring a longer prefix up from the tiers, if that is worth the wait. While the group
  // is_loading(), it must not be stepped or extended: Poll, and then call this again.
  void StartLoad(const SequenceGroup& group);

  // As Sequence::logits_from, for a group of one. It has not computed past `position`.
  void WantLogitsFrom(const SequenceGroup& group, int32_t position);

  // Erasure, expiry and resets cover it, as they do blocks.
  ScoreMemo& score_memo() { return score_memo_; }

  // Steps.

  void Append(const SequenceGroup& group, Token token);

  // Gets writable blocks for each branch's next `count` tokens, evicting cached ones as needed.
  // False if held blocks leave no room; some branches may then keep theirs, until Unreserve.
  bool Reserve(const SequenceGroup& group, int32_t count);
  void Unreserve(const SequenceGroup& group);

  // As Sequence::ReserveDraft, for a group of one branch. It takes nothing that is held.
  int32_t ReserveDraft(const SequenceGroup& group, int32_t count);

  // For kernels: one view for each branch of each chunk. The chunks are reserved.
  std::span<const StepSequence> MapPages(std::span<const GroupChunk> chunks,
                                         StepViews& views) const;

  // The next `count` tokens are computed: publishes full blocks, and queues them for the tiers.
  // Returns how many tokens were computed once before, and lost to a preemption.
  int32_t Commit(const SequenceGroup& group, int32_t count);

  // A step of `tokens` took this long. Loads are weighed against it.
  void ObserveStep(int32_t tokens, Seconds time) { restorer_.ObserveStep(tokens, time); }

  // The group's prompt is computed: counts its misses by reason.
  void RecordPrefill(const SequenceGroup& group) { explainer_.RecordPrefill(group, now_); }

  // Forks, and the ways to let blocks go.

  // A new group that shares all that `parent`, which has one branch, has computed.
  const SequenceGroup& Fork(const SequenceGroup& parent, uint64_t id);

  // Replaces the branches, all of whose tokens are computed, with these continuations of them.
  void ForkBranches(const SequenceGroup& group, std::vector<Branch> next);

  // Preemption. The group gives up every block, and later resumes from whatever has kept them.
  void SwapOut(const SequenceGroup& group);

  // Before Free. Returns the tokens of the prefix that is now retained that long.
  int32_t Retain(const SequenceGroup& group, const CacheRetention& retention);

  // Destroys the group. Its full blocks stay cached, with a checkpoint at the last of them.
  void Free(const SequenceGroup& group, ReplyEnding ending = ReplyEnding::kUnknown);

  // From any thread.
  void SetQuota(std::string_view tenant, int64_t bytes) {
    tiers_.keyring().SetQuota(tenant, bytes);
  }

  // Erasure.

  // From any thread. Erases a tenant, or with no name all. On return its secret is replaced, so no
  // later look-up finds its blocks. The next Poll drops them, and ReportErasures calls `done`.
  void Erase(const std::optional<std::string>& tenant, Eraser::Callback done);
  void ReportErasures() { eraser_.ReportDue(now_); }

  // These are as in Engine. The first two are for any thread.
  uint64_t ErasureEpoch(std::string_view tenant) const;
  void RecheckErasure(std::string_view tenant) { lookups_.RecheckSecret(tenant); }
  Status FinishErasures() { return eraser_.Finish(kErasureWait); }
  void ResetPrefixCache();

  // Time.

  // Never decreases. Blocks are stamped with it as they are released.
  void set_time(Instant now);

  // Applies erasures, ends loads that are complete or late, expires blocks, and writes behind.
  void Poll();

  // Gives the sink of KV events, if there is one, what has changed since the last call.
  void PublishEvents();

  // When Poll or ReportErasures next has work, unless `wake` comes first. Instant::max() is never.
  Instant NextDeadline(Instant now) const;

  // Figures.

  const Layout& layout() const { return cache_.layout(); }  // For any thread.
  const BlockPool& pool() const { return cache_.pool(); }
  const Tiers& tiers() const { return tiers_; }
  int64_t swaps() const { return restorer_.swaps(); }
  const std::map<MissReason, int64_t>& missed_tokens() const { return explainer_.missed_tokens(); }

  // Fills in the fields that EngineStats and PagedCacheStats have in common.
  template <typename Stats>
  void FillStats(Stats& stats) const {
    stats.capacity_bytes = pool().capacity_bytes();
    stats.free_bytes = pool().free_bytes();
    stats.cached_bytes = pool().cached_bytes();
    stats.held_bytes = pool().held_bytes();
    stats.checkpoint_bytes = cache_.CheckpointBytes();
    stats.tiers = tiers_.stats();
  }

 private:
  struct PendingErasure {
    std::vector<std::shared_ptr<const Owner>> retired;
    Eraser::Callback done;  // Null if another process erased, and this one has only heard of it.
  };

  SequenceGroup& Mutable(const SequenceGroup& group) { return groups_.at(group.id()); }
  Sequence MakeSequence(Lookup& lookup, const TierState& state);
  void AnnouncePrompt(SequenceGroup& group);
  void CheckpointEnd(SequenceGroup& group);
  void PostErasure(PendingErasure erasure);
  void ApplyErasures();
  void DropOwner(const Owner& owner);

  const Hooks hooks_;
  const std::chrono::milliseconds ttl_;
  const Pages& pages_;
  // Before the tiers, whose threads post here from their start to their end.
  std::mutex erasures_mutex_;
  std::vector<PendingErasure> erasures_;
  KvCache cache_;
  Tiers tiers_;
  Eviction eviction_;
  Eraser eraser_;
  Lookups lookups_;
  Restorer restorer_;
  Explainer explainer_;
  ScoreMemo score_memo_;
  std::unique_ptr<EventFeed> events_;  // May be null.
  std::map<uint64_t, SequenceGroup> groups_;
  Instant now_;
};

}  // namespace kvkeep
