// Explains misses: counts those of real prompts by reason, and says what any prompt would hit
// without changing the cache or its order. For the manager's owner.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "lib/cache/prompt_history.h"
#include "lib/manager/tiers.h"

namespace kvkeep {

class Explainer {
 public:
  Explainer(const KvManagerOptions& options, const Layout& layout, const Tiers& tiers);

  Explanation Explain(const Sequence& sequence, const TierState& state) const;

  // The blocks of a prompt that the tiers have but for a checkpoint. 0 with no recurrent state.
  int32_t AttentionPrefix(const Sequence& sequence, const TierState& state) const;

  // Counts the prompt's misses, and records it.
  void RecordPrefill(const SequenceGroup& group, Instant now);
  // Notes what the group has computed, as a reason for later misses.
  void Record(const SequenceGroup& group, Instant now);

  PromptHistory& history() { return history_; }
  const std::map<MissReason, int64_t>& missed_tokens() const { return missed_tokens_; }

 private:
  std::vector<Miss> UnscopedMisses(const Sequence& sequence, int32_t cached_tokens) const;

  const bool enable_prefix_caching_;
  const bool keeps_history_;
  const Tiers& tiers_;
  PromptHistory history_;
  std::map<MissReason, int64_t> missed_tokens_;
};

}  // namespace kvkeep
