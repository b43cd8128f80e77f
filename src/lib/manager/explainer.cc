#include "lib/manager/explainer.h"

#include <algorithm>
#include <string>
#include <unordered_map>

namespace kvkeep {

Explainer::Explainer(const KvManagerOptions& options, const Layout& layout, const Tiers& tiers)
    : enable_prefix_caching_(options.enable_prefix_caching),
      keeps_history_(options.history.prompt_bytes > 0),
      tiers_(tiers),
      history_(layout.block_tokens(), options.history.prompt_bytes, options.cache_ttl) {
  // Every reason has a count from the start, so that its metric does.
  for (int reason = 0; reason <= static_cast<int>(MissReason::kNotScored); ++reason) {
    missed_tokens_[static_cast<MissReason>(reason)] = 0;
  }
}

Explanation Explainer::Explain(const Sequence& sequence, const TierState& state) const {
  // Each key is located once, as a store may evict a block at any moment.
  std::unordered_map<BlockKey, BlockSource, DigestHash> located;
  const int32_t blocks = sequence.LongestPrefixInStages([&](const BlockKey& key) {
    const auto source = tiers_.Locate(key, state, tiers_.slow(), Recency::kKeep);
    if (source) located.emplace(key, *source);
    return source.has_value();
  });
  // A position waits for the slowest of its groups' blocks. One that needs none is the pool's.
  std::vector<BlockSource> slowest(blocks);
  sequence.ForEachNeededBlock(blocks, [&](int32_t /*group*/, int32_t index, const BlockKey& key) {
    slowest[index] = std::ranges::max(slowest[index], located.at(key), {}, &BlockSource::level);
  });
  // And all wait for the checkpoint.
  const auto checkpoint = [&](BlockSource& source) {
    source = std::ranges::max(source, slowest.back(), {}, &BlockSource::level);
  };
  if (sequence.has_state()) std::ranges::for_each(slowest, checkpoint);

  Explanation explanation{.prompt_tokens = sequence.num_tokens(),
                          .cached_tokens = sequence.PrefixTokens(blocks),
                          .tier_tokens = {{"pool", 0}}};
  for (const TierStats& tier : tiers_.stats()) explanation.tier_tokens[tier.name] = 0;
  for (const BlockSource& source : slowest) {
    explanation.tier_tokens[std::string(source.name())] += sequence.block_tokens();
  }
  explanation.misses = sequence.scope() ? history_.Explain(sequence, explanation.cached_tokens,
                                                           AttentionPrefix(sequence, state))
                                        : UnscopedMisses(sequence, explanation.cached_tokens);
  return explanation;
}

int32_t Explainer::AttentionPrefix(const Sequence& sequence, const TierState& state) const {
  if (!sequence.has_state()) return 0;
  return sequence.LongestAttentionPrefix([&](const BlockKey& key) {
    return tiers_.Locate(key, state, tiers_.slow(), Recency::kKeep).has_value();
  });
}

// By whole blocks, since anyone may read the counts, and send a guess to see which of them moves.
void Explainer::RecordPrefill(const SequenceGroup& group, Instant now) {
  const Sequence& sequence = group.sequence();
  const int32_t cached_tokens = std::max(group.CachedTokens(), group.tier_state().unscored_hit);
  missed_tokens_[MissReason::kNotScored] += cached_tokens - group.CachedTokens();
  for (const Miss& miss :
       sequence.scope()
           ? history_.ExplainByBlocks(sequence, cached_tokens, group.tier_state().attention_blocks)
           : UnscopedMisses(sequence, cached_tokens)) {
    missed_tokens_[miss.reason] += miss.tokens;
  }
  Record(group, now);  // So that others can diverge from it while it decodes.
}

void Explainer::Record(const SequenceGroup& group, Instant now) {
  if (!keeps_history_ || !group.sequence().scope()) return;
  history_.Record(group.sequence(), group.prompt_tokens(), now);
}

std::vector<Miss> Explainer::UnscopedMisses(const Sequence& sequence, int32_t cached_tokens) const {
  return {{.reason = enable_prefix_caching_ ? MissReason::kNeverSeen : MissReason::kCachingOff,
           .first_token = cached_tokens,
           .tokens = sequence.num_tokens() - cached_tokens}};
}

}  // namespace kvkeep
