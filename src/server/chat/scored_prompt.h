// The log-probabilities of a prompt's tokens, each the very bits that it would have in a reply. The
// engine fills it in before the prompt's decoders choose. It is then constant, and for any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/request.h"
#include "server/llama/sampler.h"

namespace kvkeep {

class ScoredPrompt final : public PromptScorer {
 public:
  ScoredPrompt(std::vector<Token> tokens, int32_t alternatives)
      : tokens_(std::move(tokens)), alternatives_(alternatives) {}

  std::string id() const override { return std::to_string(alternatives_); }
  int32_t width() const override { return 2 + 2 * alternatives_; }
  void Score(std::span<const float> logits, Token token, std::span<float> score) override;
  void Scored(std::vector<float> scores) override { scores_ = std::move(scores); }

  std::span<const Token> tokens() const { return tokens_; }
  size_t bytes() const { return tokens_.size() * sizeof(Token) + scores_.size() * sizeof(float); }

  // With no more alternatives than it has. The first token has none, and NaN as its own.
  Sample At(size_t position, int32_t alternatives) const;
  // How many tokens were at least as likely, itself among them. Not for the first.
  int32_t RankAt(size_t position) const { return static_cast<int32_t>(ScoreAt(position)[1]); }

 private:
  std::span<const float> ScoreAt(size_t position) const {
    return std::span(scores_).subspan((position - 1) * width(), width());
  }

  const std::vector<Token> tokens_;
  const int32_t alternatives_;
  // For each token after the first: its log-probability and rank, and then each alternative's id
  // and log-probability. A float is exact up to 2^24, which no vocabulary comes near.
  std::vector<float> scores_;
};

}  // namespace kvkeep
