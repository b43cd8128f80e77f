#include "lib/schedule/chunking.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep {
namespace {

// In the smallest models, attention to so many tokens costs about as much as the rest of a token.
constexpr int32_t kDoublingPosition = 2048;

bool IsInteractive(const Job* job) { return !job->ticket.is_background(); }
bool IsPrefilling(const Job* job) {
  return !job->is_choosing && job->sequence().num_remaining_tokens() > 1;
}

// Hands out a step's prefill tokens, and remembers who computes which block.
class PrefillBudget {
 public:
  PrefillBudget(int32_t tokens, std::span<Job* const> jobs, const StepShape& shape)
      : tokens_(tokens),
        block_tokens_(shape.block_tokens),
        paced_tokens_(std::max(shape.step_tokens / 8, shape.block_tokens)),
        highest_cost_(paced_tokens_ / shape.block_tokens),
        rows_(shape.prompt_rows) {
    for (const Job* job : jobs) {
      if (IsInteractive(job) && !IsPrefilling(job)) streaming_.insert(job->ticket.tenant);
    }
  }

  // The most by which it can grow.
  int32_t TokensFor(const Chunk& chunk) const {
    const Sequence& sequence = chunk.job->sequence();
    const int32_t start = sequence.num_computed_tokens() + chunk.tokens;
    const int32_t unscored = std::clamp(sequence.logits_from() - start, 0, tokens_);
    const int32_t cost = CostOf(*chunk.job);
    return std::min({tokens_, unscored + rows_, cost == 0 ? tokens_ : paced_tokens_ / cost});
  }

  // Lengthens `chunk` by up to `most` tokens.
  void Extend(Chunk& chunk, int32_t most = INT32_MAX) {
    const Sequence& sequence = chunk.job->sequence();
    const int32_t start = sequence.num_computed_tokens() + chunk.tokens;
    int32_t end = start + std::min({most, TokensFor(chunk), chunk.job->kv.ChunkEnd() - start});
    if (end == start) return;
    // Only full blocks can be shared, so a chunk that leaves more to do ends with one if it can.
    const int32_t aligned_end = end - end % block_tokens_;
    if (end < sequence.num_tokens() && aligned_end > sequence.num_computed_tokens()) {
      end = std::max(aligned_end, start);
    }
    if (!sequence.has_state()) end = StopBeforeSharedBlock(*chunk.job, start, end);
    chunk.tokens += end - start;
    tokens_ -= end - start;
    rows_ -= std::clamp(end - sequence.logits_from(), 0, end - start);
    paced_tokens_ -= (end - start) * CostOf(*chunk.job);
  }

 private:
  // What each of the job's tokens takes of `paced_tokens_`: nothing if no other tenant streams.
  int32_t CostOf(const Job& job) const {
    if (streaming_.size() == streaming_.count(job.ticket.tenant)) return 0;
    return std::min(1 + job.sequence().num_computed_tokens() / kDoublingPosition, highest_cost_);
  }

  // Returns how far towards `end` the job gets before a block that another job computes in this
  // step. The blocks up to there are then this job's to compute.
  int32_t StopBeforeSharedBlock(const Job& job, int32_t start, int32_t end) {
    const std::span<const Digest> keys = job.sequence().chain_keys();
    for (int32_t index = start / block_tokens_;
         index * block_tokens_ < end && index < std::ssize(keys); ++index) {
      const Job* owner = owners_.try_emplace(keys[index], &job).first->second;
      if (owner != &job && index < job.sequence().num_reusable_blocks()) {
        return std::max(index * block_tokens_, start);
      }
    }
    return end;
  }

  int32_t tokens_;
  int32_t block_tokens_;
  int32_t paced_tokens_;                  // For the prompts that another tenant's stream waits for.
  int32_t highest_cost_;                  // So that a step has room for a block at any position.
  int32_t rows_;                          // Of logits, for prompts that are scored.
  std::set<std::string_view> streaming_;  // Tenants.
  std::unordered_map<Digest, const Job*, DigestHash> owners_;
};

// An eighth of a step, or half that beside interactive streams, whose tokens wait for it too.
int32_t BackgroundTokens(std::span<Job* const> jobs, const StepShape& shape) {
  const int32_t parts = std::ranges::any_of(jobs, IsInteractive) ? 16 : 8;
  return std::max(shape.step_tokens / parts, shape.block_tokens);
}

// Whether `leader` is at least as far along as `job`, and its next block is one that `job` needs
// too.
bool Leads(const Job& leader, const Job& job) {
  const Sequence& ahead = leader.sequence();
  const Sequence& behind = job.sequence();
  const int32_t index = ahead.num_computed_tokens() / ahead.block_tokens();
  return ahead.has_state() && leader.ticket.priority <= job.ticket.priority &&
         ahead.num_computed_tokens() >= behind.num_computed_tokens() &&
         index < std::min(ahead.num_reusable_blocks(), behind.num_reusable_blocks()) &&
         ahead.chain_keys()[index] == behind.chain_keys()[index];
}

struct Prefill {
  Chunk* chunk;
  int32_t remaining_tokens;  // Or those of a job that waits for it, if they are fewer.
};

// Only an earlier job can lead, so the first never waits.
void AddPrefill(Chunk& chunk, std::vector<Prefill>& prefills) {
  const int32_t remaining = chunk.job->sequence().num_remaining_tokens();
  const auto leader = std::ranges::find_if(
      prefills, [&](const Prefill& earlier) { return Leads(*earlier.chunk->job, *chunk.job); });
  if (leader == prefills.end()) return prefills.push_back({&chunk, remaining});
  leader->remaining_tokens = std::min(leader->remaining_tokens, remaining);
}

}  // namespace

std::vector<Chunk> ShareStep(std::span<Job* const> jobs, const StepShape& shape) {
  // While an interactive prompt is being computed, background work sits the step out.
  const bool urgent = std::ranges::any_of(
      jobs, [](const Job* job) { return IsInteractive(job) && IsPrefilling(job); });
  int32_t tokens = shape.step_tokens;
  std::vector<Chunk> chunks;
  chunks.reserve(jobs.size());
  std::vector<Prefill> prefills;
  for (Job* job : jobs) {
    if (job->is_choosing || (urgent && !IsInteractive(job) && job != shape.aged)) continue;
    chunks.push_back({.job = job, .tokens = IsPrefilling(job) ? 0 : 1});
    tokens -= chunks.back().tokens * job->num_branches();
    if (IsPrefilling(job)) AddPrefill(chunks.back(), prefills);
  }
  KVKEEP_CHECK(tokens >= std::ssize(prefills));

  const int32_t background_tokens = BackgroundTokens(jobs, shape);
  PrefillBudget budget(urgent ? tokens : std::min(tokens, background_tokens), jobs, shape);
  // The first prefill gets half. An aged one does not use up that right of the first interactive
  // one.
  for (const auto& [chunk, remaining_tokens] : prefills) {
    const bool ahead_of_its_class = urgent && !IsInteractive(chunk->job);
    const int32_t half = (budget.TokensFor(*chunk) + 1) / 2;
    budget.Extend(*chunk, ahead_of_its_class ? std::min(half, background_tokens) : half);
    if (!ahead_of_its_class) break;
  }
  std::ranges::stable_sort(prefills, {}, [](const Prefill& prefill) {
    return std::pair(prefill.chunk->job->ticket.priority, prefill.remaining_tokens);
  });
  for (const Prefill& prefill : prefills) budget.Extend(*prefill.chunk);

  std::erase_if(chunks, [](const Chunk& chunk) { return chunk.tokens == 0; });
  return chunks;
}

}  // namespace kvkeep
