// Chooses tokens from logits, for one sequence. Use it from one thread at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kvkeep/token.h"

namespace kvkeep {

// Meanings and order of application are vLLM's: bias, penalties, temperature, min_p, top_k, top_p.
struct SamplingOptions {
  float temperature = 1;  // 0 is greedy.
  float top_p = 1;
  int32_t top_k = 0;  // 0 keeps all.
  float min_p = 0;
  float presence_penalty = 0;    // Over generated tokens.
  float frequency_penalty = 0;   // Over generated tokens.
  float repetition_penalty = 1;  // Over the prompt and generated tokens.
  std::optional<int64_t> seed;
  std::optional<int32_t> top_logprobs;  // Report log-probabilities, with so many alternatives.
  std::vector<std::pair<Token, float>> logit_bias;
};

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;  // Of the model's own distribution, before penalties and temperature.
};

struct Sample {
  TokenLogprob chosen;            // `logprob` is set only with `top_logprobs`.
  std::vector<TokenLogprob> top;  // The likeliest first.
};

class Sampler {
 public:
  // Every token of `prompt` is in the vocabulary.
  Sampler(const SamplingOptions& options, std::span<const Token> prompt);
  ~Sampler();
  Sampler(Sampler&&) noexcept;
  Sampler& operator=(Sampler&&) noexcept;

  // A logit that is NaN counts as minus infinity. Log-probabilities are finite: at least -9999.
  Sample Next(std::span<const float> logits);

  // The three parts of Next, for a caller that rules tokens out. Scores are logits with bias and
  // penalties, and are valid until this thread next asks any sampler for some.
  std::span<const float> Scores(std::span<const float> logits);
  Token Choose(std::span<const float> scores);
  Sample Take(std::span<const float> logits, Token token);

 private:
  class State;

  std::unique_ptr<State> state_;
};

}  // namespace kvkeep
