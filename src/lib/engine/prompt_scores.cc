#include "lib/engine/prompt_scores.h"

#include <algorithm>
#include <utility>

namespace kvkeep {

int32_t PromptRowsInAStep(const ModelInfo& info) {
  constexpr int32_t kLogitsInAStep = 8 << 20;  // 32 MiB
  return std::max(std::min(kLogitsInAStep / std::max(info.vocab_size, 1), info.max_logit_rows), 1);
}

PromptScores::PromptScores(std::shared_ptr<PromptScorer> scorer, KvManager& manager,
                           const SequenceGroup& kv)
    : scorer_(std::move(scorer)),
      id_(scorer_->id()),
      width_(scorer_->width()),
      manager_(manager),
      kv_(kv) {
  WantTheRest();
}

void PromptScores::Recall(Instant now) {
  if (!kv_.sequence().scope()) return;
  for (int32_t block = known_rows() / block_rows(); block < num_rows() / block_rows(); ++block) {
    const std::span<const float> known = manager_.score_memo().Use(KeyOf(block), now);
    if (known.empty()) break;
    scores_.resize(width_ * block * block_rows());
    scores_.insert(scores_.end(), known.begin(), known.end());
  }
  WantTheRest();
}

void PromptScores::Add(std::span<const std::span<const float>> rows, Instant now) {
  const Sequence& sequence = kv_.sequence();
  for (const std::span<const float> logits : rows) {
    if (known_rows() == num_rows()) break;
    scores_.resize(scores_.size() + width_);
    scorer_->Score(logits, sequence.tokens()[known_rows()], std::span(scores_).last(width_));
    if (!sequence.scope() || known_rows() % block_rows() != 0) continue;
    manager_.score_memo().Add(KeyOf(known_rows() / block_rows() - 1), sequence.scope()->owner.id,
                              std::span(scores_).last(width_ * block_rows()), now);
  }
  WantTheRest();
}

void PromptScores::Finish() { scorer_->Scored(std::move(scores_)); }

// A block's last row scores the first token of the next block.
Digest PromptScores::KeyOf(int32_t block) const {
  const Sequence& sequence = kv_.sequence();
  const int32_t end = (block + 1) * block_rows();
  return Hasher()
      .Add("scores of", sequence.chain_keys()[block])
      .Add("next", int64_t{sequence.tokens()[end]})
      .Add("scorer", id_)
      .Finish();
}

void PromptScores::WantTheRest() {
  manager_.WantLogitsFrom(kv_, known_rows() < num_rows() ? known_rows() : kNever);
}

}  // namespace kvkeep
