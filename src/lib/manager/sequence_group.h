// The sequences of one prompt: a single one, or the branches of a beam search, which are of one
// length and advance together. It also records what they had to compute, and what the tiers know of
// them. Only KvManager and its parts change one; all others see it as const.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "kvkeep/executor.h"
#include "kvkeep/request.h"
#include "lib/base/instant.h"
#include "lib/cache/sequence.h"
#include "lib/store/owner.h"
#include "lib/store/pages.h"

namespace kvkeep {

using KeySet = std::unordered_set<BlockKey, DigestHash>;

// What a finished look-up found, and how loads have gone since.
struct TierState {
  std::shared_ptr<const Owner> owner;
  // Set if the owner's lease had run out. Blocks are then shared only within this period, and in
  // memory.
  std::optional<int64_t> unconfirmed_period;
  KeySet remote_keys;  // Believed to be in the remote tier, or on their way there.
  // How much longer slow tiers may keep the group waiting, beyond the compute that they save it.
  Seconds wait_budget{0};
  // Set while it waits for a load: the pool's bytes that are held to receive it.
  std::optional<int64_t> loading_bytes;
  // Set while it computes beside a load that it no longer waits for: where it began to.
  std::optional<int32_t> racing_from_tokens;
  // With recurrent state, a search of the tiers looks at every block that is left. So after one in
  // vain, the group computes this far before the next.
  int32_t next_search_tokens = 0;
  // Where a load last fell short. The group computes past there before it tries again.
  std::optional<int32_t> stuck_at_tokens;
  std::map<int32_t, std::string_view> restored_from;  // The tier, by the index of the block.
  bool swapped_out = false;                           // And nothing has come from a tier since.
  bool awaits_disk = false;  // The disk was short, so its end decides what is written there.
  int32_t retained_tokens =
      0;  // As its request asked. A short disk takes those whatever they are worth.
  int32_t attention_blocks = 0;  // Explainer::AttentionPrefix, when the prompt came.
  int32_t unscored_hit = 0;  // The tokens that a prompt would have hit then, were it not scored.
};

class SequenceGroup {
 public:
  SequenceGroup(uint64_t id, Sequence sequence, TierState tier_state = {});

  uint64_t id() const { return id_; }

  // There is more than one branch only while a beam search decodes. `sequence` is the first.
  std::span<const Sequence> branches() const { return branches_; }
  std::span<Sequence> branches() { return branches_; }
  const Sequence& sequence() const { return branches_.front(); }
  Sequence& sequence() { return branches_.front(); }
  const TierState& tier_state() const { return tier_state_; }
  TierState& tier_state() { return tier_state_; }

  int32_t prompt_tokens() const { return static_cast<int32_t>(was_computed_.size()); }
  int32_t generated_tokens() const;

  bool is_loading() const { return tier_state_.loading_bytes.has_value(); }
  int64_t loading_bytes() const { return tier_state_.loading_bytes.value_or(0); }

  // Prompt tokens in [begin, end) that it has got past without ever computing them.
  int32_t CachedTokens(int32_t begin = 0, int32_t end = INT32_MAX) const;
  // Those of them that came from below the pool, by the name of the tier.
  std::map<std::string, int32_t> RestoredTokens() const;
  // What the last query no longer saw. Nothing without a bound.
  std::optional<int32_t> DroppedTokens() const;

  // Sequence::ChunkEnd, or less in a race with a load.
  int32_t ChunkEnd() const;

  // Whether a choice of tokens follows the next `count`.
  bool WantsLogitsAfter(int32_t count) const;
  // Of each branch's next `count` tokens, how many of the last have logits that are wanted.
  int32_t LogitRows(int32_t count) const;

  // The pool's part of KvManager's methods of these names, and of its SwapOut.
  int32_t Commit(int32_t count);
  SequenceGroup Fork(uint64_t id) const;
  void ForkBranches(std::vector<Branch> next);
  void Suspend();

 private:
  int32_t depth() const { return sequence().num_tokens() - prompt_tokens(); }
  int32_t FurthestComputed() const;
  void Apply(std::span<const Branch> next);

  uint64_t id_;
  std::vector<Sequence> branches_;
  TierState tier_state_;
  // Each step of a beam search. After a preemption the group replays them from its prompt, which
  // rebuilds the same tree in the same memory whether or not anything is still cached.
  std::vector<std::vector<Branch>> beam_steps_;
  std::vector<bool> was_computed_;  // [prompt position]
  int32_t furthest_before_preemption_ = 0;
};

// The next `tokens` tokens of each of a group's branches.
struct GroupChunk {
  const SequenceGroup* group = nullptr;
  int32_t tokens = 0;
  std::span<const Token> draft;  // Guesses at the tokens after those. Each has a row of logits.
};

// Turns block tables into the page tables that kernels take, in buffers that are reused.
class StepViews {
 public:
  // One view for each branch of each chunk, valid until the next call or until a group changes.
  std::span<const StepSequence> Build(std::span<const GroupChunk> chunks, const BlockPool& pool,
                                      const Pages& pages);

  // The page tables of one sequence, valid as long. Only as the first call.
  std::span<const PageTable> BuildTables(std::span<const BlockTable> tables, const BlockPool& pool,
                                         const Pages& pages);

 private:
  std::span<const PageTable> AddTables(std::span<const BlockTable> tables, const BlockPool& pool,
                                       const Pages& pages);

  std::span<const StatePages> AddStates(const RecurrentState& state, const BlockPool& pool,
                                        const Pages& pages);

  std::span<const Token> AddDraft(std::span<const Token> known, std::span<const Token> draft);

  std::vector<Token> tokens_;
  std::vector<std::byte*> blocks_;
  std::vector<StatePages> states_;
  std::vector<PageTable> tables_;
  std::vector<StepSequence> sequences_;
};

}  // namespace kvkeep
