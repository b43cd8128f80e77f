// A list of tokens and the blocks that hold its KV. It is a count of computed tokens catching up
// with a count of known tokens, either by computing (Reserve, then Commit) or from the cache
// (Adopt).
//
// With recurrent layers it also has their state, and takes checkpoints of it. That part is in
// sequence_checkpoints.cc.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "kvkeep/token.h"
#include "lib/cache/block_pool.h"
#include "lib/cache/drop_schedule.h"
#include "lib/cache/kv_cache.h"
#include "lib/cache/out_of_window.h"
#include "lib/cache/recurrent_state.h"

namespace kvkeep {

// The first position whose query no longer sees `position`.
int32_t FirstBlindTo(const AttentionSpan& span, int32_t position);

// Sequences share blocks only within one scope.
struct CacheScope {
  Digest root_key{};
  CacheOwner owner;
};

class Sequence {
 public:
  using BlockVisitor = std::function<void(int32_t group, int32_t index, const BlockKey&)>;

  // Without a scope the sequence neither reuses blocks nor leaves any behind.
  Sequence(KvCache& cache, std::optional<CacheScope> scope, std::vector<Token> tokens,
           const DropSchedule& schedule = {});
  Sequence(Sequence&&) = default;
  Sequence& operator=(Sequence&&) = delete;
  ~Sequence() { Release(); }

  std::span<const Token> tokens() const { return tokens_; }
  int32_t num_tokens() const { return static_cast<int32_t>(tokens_.size()); }
  int32_t num_computed_tokens() const { return num_computed_tokens_; }
  int32_t num_remaining_tokens() const { return num_tokens() - num_computed_tokens_; }

  int32_t block_tokens() const { return cache_->layout().block_tokens(); }
  const DropSchedule& drop_schedule() const { return drops_.schedule(); }

  // How far one step may take the sequence: to its end, or to its next drop.
  int32_t StepEnd() const;
  // How far it should: no further than the next checkpoint, which a longer step would skip.
  int32_t ChunkEnd() const;

  // One for each group of attention layers. All have num_blocks() entries.
  const std::vector<BlockTable>& block_tables() const { return tables_; }
  int32_t num_blocks() const {
    return tables_.empty() ? 0 : static_cast<int32_t>(tables_.front().size());
  }

  bool has_state() const { return cache_->layout().has_state(); }
  const RecurrentState& state() const { return state_; }
  // Where it has taken checkpoints, or resumed from them, as counts of blocks. Some may be gone.
  const std::set<int32_t>& checkpoints() const { return checkpoints_; }

  const std::optional<CacheScope>& scope() const { return scope_; }

  // One for each full block of known tokens; none without a scope.
  std::span<const Digest> chain_keys() const { return chain_keys_; }

  // The key of the part-filled block that Suspend left in the cache, until all is computed.
  const std::optional<Digest>& tail_key() const { return tail_key_; }

  // The full blocks that may come from a cache: the last token is always computed, for its logits.
  int32_t num_reusable_blocks() const;

  void Append(Token token);

  // The logits of this position and all later ones are wanted, so no hit passes it. Usually kNever.
  int32_t logits_from() const { return logits_from_; }
  void set_logits_from(int32_t position) { logits_from_ = position; }

  // The longest prefix, in blocks, that the sequence could continue from if it had every block that
  // `has` accepts. Each group needs only the blocks that it still sees from there, which for
  // recurrent layers is the checkpoint. Returns 0 if no
  // such prefix is beyond what is computed. It ends at the first drop whose choice is not known.
  int32_t LongestPrefix(const std::function<bool(const BlockKey&)>& has) const;
  int32_t LongestCachedPrefix() const;

  // The same, but it goes on past such drops while it has all that they may choose from.
  int32_t LongestPrefixInStages(const std::function<bool(const BlockKey&)>& has) const;

  // The same as LongestPrefix, if a hit needed no checkpoint.
  int32_t LongestAttentionPrefix(const std::function<bool(const BlockKey&)>& has) const;

  int32_t PrefixTokens(int32_t prefix_blocks) const;

  // Visits the blocks that continuing from `prefix_blocks` needs, and that the sequence lacks.
  void ForEachNeededBlock(int32_t prefix_blocks, const BlockVisitor& visit) const;

  // The keys of its blocks and checkpoints, in order.
  std::vector<BlockKey> BlockKeys() const;

  // Those that it or a later prompt has a use for, with their blocks' indices: what is in view at
  // its end, at a resume point, or after `hit_blocks`.
  std::vector<std::pair<int32_t, BlockKey>> UsefulKeys(int32_t hit_blocks = 0) const;

  // Jumps to LongestCachedPrefix() for as long as there is one.
  void AdoptCachedPrefix();

  // Gets writable blocks for the next `count` tokens, or changes nothing and returns false.
  bool Reserve(int32_t count);

  // With no recurrent state, after Reserve of the last known token: also gets blocks for up to
  // `count` guesses at the tokens that follow, short of the next drop. Returns for how many. One
  // that is right is appended and committed; Unreserve lets go of the others' blocks.
  int32_t ReserveDraft(int32_t count);

  // Lets go of blocks that were reserved and hold nothing computed.
  void Unreserve();

  // The next `count` tokens are computed: publishes full blocks, and lets go of unseen ones.
  void Commit(int32_t count);

  // A later prompt is likely to part from this one at `position`.
  void AddResumePoint(int32_t position);

  // With state and a scope, before anything is computed: the prompt is going to be, so other
  // prompts take checkpoints where it parts from them. It parts from an earlier one after
  // `parting_blocks`, unless that is 0.
  void AnnouncePrompt(int32_t parting_blocks);

  // The sequence stops here. Keeps a checkpoint at its last full block if it can, and returns that
  // block's index. Only Suspend, RetainPrefix and Release may follow.
  std::optional<int32_t> CheckpointEnd();

  // Takes back the cached blocks that are in view at resume points, so that they are released with
  // the rest, and last as long. Only Release may follow.
  void HoldResumePoints();

  // Retains the blocks from which a later prompt could continue the first `max_tokens` that are
  // computed. Sliding layers keep only what is seen from there, and from the end of the prompt.
  // Returns the tokens of the longest prefix that is now retained that long, which the pool's
  // limits may have cut short.
  int32_t RetainPrefix(int32_t prompt_tokens, int32_t max_tokens, Instant until);

  // Lets go of every block, and starts again from no computed tokens.
  void Release();

  // Like Release, but a sequence that is decoding also leaves its part-filled block and its state
  // in the cache, so that it can resume with nothing to recompute.
  void Suspend();

  // Releases, and forgets all but the first `num_tokens`.
  void Rewind(int32_t num_tokens);

  // From now on the sequence has no scope. It keeps the blocks that it holds.
  void LeaveScope();

  // A sequence that shares all computed blocks. Whichever writes to a shared block first copies it.
  Sequence Fork() const;

 private:
  int32_t num_tables() const { return static_cast<int32_t>(tables_.size()); }
  int32_t FirstVisibleBlock(int32_t group, int32_t position) const;
  int32_t LongestPrefixUpTo(int32_t position,
                            const std::function<bool(const BlockKey&)>& has) const;
  void ForEachAttentionPrefix(int32_t position, const std::function<bool(const BlockKey&)>& has,
                              const std::function<void(int32_t)>& visit) const;
  BlockView ViewOf(int32_t group, int32_t index) const;
  const Digest& ChainKeyOf(int32_t index) const;
  BlockKey KeyOf(int32_t group, int32_t index) const;
  bool ReserveBlocks(int32_t count);
  void PublishBlock(int32_t index);
  void ExtendKeys();
  void NoteSharedPrefix();
  void Adopt(int32_t prefix_blocks);
  void AdvanceTo(int32_t num_computed_tokens);
  void LetGo(int32_t group, int32_t index);
  Digest NextDropKey() const;
  void RecallDrops();
  void ChooseDrop();

  std::optional<CheckpointPlan::Point> NextCheckpoint() const;
  int32_t LastCheckpoint() const;
  bool CanCheckpoint() const;
  CheckpointTraits TraitsAt(int32_t position, CheckpointKind kind) const;
  const BlockLease& BlockEndingAt(int32_t position) const;
  void TakeCheckpoint(int32_t position, CheckpointKind kind);
  void NoteReturn(int32_t prefix_blocks);
  void ReserveState(int32_t count);
  void CommitState(int32_t num_computed_tokens);
  void AdoptState(int32_t prefix_blocks);
  void ReleaseState();
  bool IsAwaited(int32_t position) const;
  void Unpin();

  KvCache* cache_;
  std::optional<CacheScope> scope_;
  std::vector<Token> tokens_;
  std::vector<Digest> chain_keys_;
  std::optional<Digest> tail_key_;
  std::vector<BlockTable> tables_;  // [layer group]
  int32_t num_computed_tokens_ = 0;
  int32_t logits_from_ = kNever;
  DropRecord drops_;
  OutOfWindowBlocks out_of_window_;

  RecurrentState state_;
  CheckpointPlan checkpoint_plan_;
  std::set<int32_t> checkpoints_;
  std::unique_ptr<PendingPrompts::Entry> pending_prompt_;
  int32_t rolling_position_ = 0;  // Of the rolling checkpoint, or 0.
  int32_t pinned_position_ = 0;   // Likewise of the pinned one.
  Lineage lineage_;
  int32_t returned_to_blocks_ = 0;  // The furthest that the eviction policy has heard of.
};

}  // namespace kvkeep
