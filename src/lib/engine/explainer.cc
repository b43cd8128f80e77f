#include "lib/engine/explainer.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace kvkeep {
namespace {

constexpr int64_t kMaxQuestions = 256;  // Of one tenant, so that it cannot crowd out the others.
// In the order of MissReason.
constexpr std::array<std::string_view, 6> kReasonNames = {
    "never_seen", "evicted", "expired", "diverged", "partial_block", "caching_off"};

}  // namespace

std::string_view NameOf(MissReason reason) { return kReasonNames.at(static_cast<size_t>(reason)); }

Explainer::Explainer(const EngineOptions& options, const Layout& layout, int64_t history_bytes,
                     Tiering& tiering, SequenceMaker make_sequence)
    : enable_prefix_caching_(options.enable_prefix_caching),
      block_tokens_(layout.block_tokens()),
      tiering_(tiering),
      make_sequence_(std::move(make_sequence)),
      history_(block_tokens_, history_bytes, options.cache_ttl) {
  for (size_t i = 0; i < kReasonNames.size(); ++i) missed_tokens_[static_cast<MissReason>(i)] = 0;
}

Status Explainer::Ask(Request request, Callback done) {
  const std::scoped_lock lock(mutex_);
  const auto is_own = [&](const Question& other) { return other.request.tenant == request.tenant; };
  if (std::ranges::count_if(questions_, is_own) >= kMaxQuestions) {
    return Fail(ErrorCode::kOverloaded, "Too many explanations are under way.");
  }
  Lookup lookup = tiering_.lookups().Start(request, Recency::kKeep);
  questions_.push_back({std::move(request), std::move(lookup), std::move(done)});
  return {};
}

void Explainer::AnswerDue(Instant now, bool all) {
  history_.Expire(now);
  std::list<Question> due;
  std::unique_lock lock(mutex_);
  for (auto next = questions_.begin(); next != questions_.end();) {
    const auto question = next++;
    if (all || tiering_.lookups().DueAt(question->lookup) <= now) {
      due.splice(due.end(), questions_, question);
    }
  }
  lock.unlock();
  for (auto& [request, lookup, done] : due) {
    tiering_.lookups().Finish(lookup, now);
    done(Explain(make_sequence_(request, lookup), lookup));
  }
}

std::optional<Instant> Explainer::NextDeadline() const {
  const std::scoped_lock lock(mutex_);
  if (questions_.empty()) return std::nullopt;
  return tiering_.lookups().DueAt(questions_.front().lookup);
}

// Anyone may read the counts, and send a guess to see which of them moves.
void Explainer::OnPrefilled(const Job& job, Instant now) {
  const Sequence& sequence = job.sequence();
  for (const Miss& miss : sequence.scope() ? history_.ExplainByBlocks(sequence, job.CachedTokens())
                                           : UnscopedMisses(sequence, job.CachedTokens())) {
    missed_tokens_[miss.reason] += miss.tokens;
  }
  OnEnded(job, now);  // So that others can diverge from it while it decodes.
}

void Explainer::OnEnded(const Job& job, Instant now) {
  if (job.sequence().scope()) history_.Record(job.sequence(), job.prompt_tokens(), now);
}

Explanation Explainer::Explain(const Sequence& sequence, const Lookup& lookup) const {
  const std::vector<std::string> tiers = tiering_.Names();
  // Each key is located once, as a store may evict a block at any moment.
  std::unordered_map<BlockKey, size_t, DigestHash> located;
  const int32_t blocks = sequence.LongestPrefixInStages([&](const BlockKey& key) {
    const std::optional<size_t> tier = tiering_.Peek(key, lookup);
    if (tier) located.emplace(key, *tier);
    return tier.has_value();
  });
  // A position waits for the slowest of its groups' blocks. One that needs none is the pool's.
  std::vector<size_t> slowest(blocks);
  sequence.ForEachNeededBlock(blocks, [&](int32_t /*group*/, int32_t index, const BlockKey& key) {
    slowest[index] = std::max(slowest[index], located.at(key));
  });

  Explanation explanation{.prompt_tokens = sequence.num_tokens(),
                          .cached_tokens = sequence.PrefixTokens(blocks)};
  for (const std::string& name : tiers) explanation.tier_tokens[name] = 0;
  for (const size_t tier : slowest) explanation.tier_tokens[tiers[tier]] += block_tokens_;
  explanation.misses = sequence.scope() ? history_.Explain(sequence, explanation.cached_tokens)
                                        : UnscopedMisses(sequence, explanation.cached_tokens);
  return explanation;
}

std::vector<Miss> Explainer::UnscopedMisses(const Sequence& sequence, int32_t cached_tokens) const {
  return {{.reason = enable_prefix_caching_ ? MissReason::kNeverSeen : MissReason::kCachingOff,
           .first_token = cached_tokens,
           .tokens = sequence.num_tokens() - cached_tokens}};
}

}  // namespace kvkeep
