#include "schedule/chunking.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/check.h"

namespace kvkeep {
namespace {

// Hands out a step's prefill tokens, and remembers who computes which block.
class PrefillBudget {
 public:
  PrefillBudget(int32_t tokens, int32_t block_tokens)
      : tokens_(tokens), block_tokens_(block_tokens) {}

  int32_t tokens() const { return tokens_; }

  // Lengthens `chunk` by up to `most` tokens.
  void Extend(Chunk& chunk, int32_t most) {
    const Sequence& sequence = chunk.job->sequence();
    const int32_t start = sequence.num_computed_tokens() + chunk.tokens;
    int32_t end = start + std::min({most, tokens_, sequence.StepEnd() - start});
    if (end == start) return;
    // Only full blocks can be shared, so a chunk that leaves more to do ends with one if it can.
    const int32_t aligned_end = end - end % block_tokens_;
    if (end < sequence.num_tokens() && aligned_end > sequence.num_computed_tokens()) {
      end = std::max(aligned_end, start);
    }
    end = Claim(*chunk.job, start, end);
    chunk.tokens += end - start;
    tokens_ -= end - start;
  }

 private:
  // Returns how far towards `end` the job gets before a block that it can take from another job.
  int32_t Claim(const Job& job, int32_t start, int32_t end) {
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
  std::unordered_map<Digest, const Job*, DigestHash> owners_;
};

bool IsInteractive(const Job* job) { return !job->ticket().is_background(); }
bool IsPrefilling(const Job* job) { return job->sequence().num_remaining_tokens() > 1; }

// An eighth of a step, or half that beside interactive streams, whose tokens wait for it too.
int32_t BackgroundTokens(std::span<Job* const> jobs, const StepShape& shape) {
  const int32_t parts = std::ranges::any_of(jobs, IsInteractive) ? 16 : 8;
  return std::max(shape.step_tokens / parts, shape.block_tokens);
}

}  // namespace

std::vector<Chunk> ShareStep(std::span<Job* const> jobs, const StepShape& shape) {
  const bool urgent = std::ranges::any_of(
      jobs, [](const Job* job) { return IsInteractive(job) && IsPrefilling(job); });
  int32_t tokens = shape.step_tokens;
  std::vector<Chunk> chunks;
  chunks.reserve(jobs.size());
  std::vector<Chunk*> prefills;
  for (Job* job : jobs) {
    if (urgent && !IsInteractive(job) && job != shape.aged) continue;
    chunks.push_back({.job = job, .tokens = IsPrefilling(job) ? 0 : 1});
    tokens -= chunks.back().tokens * static_cast<int32_t>(job->branches().size());
    if (IsPrefilling(job)) prefills.push_back(&chunks.back());
  }
  KVKEEP_CHECK(tokens >= std::ssize(prefills));

  const int32_t background_tokens = BackgroundTokens(jobs, shape);
  PrefillBudget budget(urgent ? tokens : std::min(tokens, background_tokens), shape.block_tokens);
  for (Chunk* chunk : prefills) {
    const bool ahead_of_its_class = urgent && !IsInteractive(chunk->job);
    const int32_t half = (budget.tokens() + 1) / 2;
    budget.Extend(*chunk, ahead_of_its_class ? std::min(half, background_tokens) : half);
    if (!ahead_of_its_class) break;
  }
  std::ranges::stable_sort(prefills, {}, [](const Chunk* chunk) {
    return std::pair(chunk->job->ticket().priority, chunk->job->sequence().num_remaining_tokens());
  });
  for (Chunk* chunk : prefills) budget.Extend(*chunk, budget.tokens());

  std::erase_if(chunks, [](const Chunk& chunk) { return chunk.tokens == 0; });
  return chunks;
}

}  // namespace kvkeep
