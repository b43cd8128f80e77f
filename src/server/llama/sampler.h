// Chooses tokens from logits, for one sequence. Use it from one thread at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kvkeep/token.h"

struct llama_sampler;     // NOLINT(readability-identifier-naming): libllama's.
struct llama_token_data;  // NOLINT(readability-identifier-naming)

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
  int32_t min_tokens = 0;  // The first so many are none of `end_tokens`, if any other can be.
  std::vector<Token> end_tokens;
};

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;  // Finite. Of the model's own distribution, before penalties and temperature.
};

struct Sample {
  TokenLogprob chosen;            // `logprob` is set only with `top_logprobs`.
  std::vector<TokenLogprob> top;  // The likeliest first.
};

// The distribution over a whole vocabulary. It keeps one sum for each run of tokens, so a draw
// walks only one run. It views the scores.
class Softmax {
 public:
  // `highest` is the highest score, and `temperature` is above 0.
  Softmax(std::span<const float> scores, float highest, float temperature);

  // Of all tokens, where the likeliest weighs 1. It is 0 if `highest` is not finite.
  double total_weight() const { return weights_before_.back(); }

  // The token at which the weights, added in order, pass `share` of a total that is above 0.
  // `share` is at least 0 and under 1. A token that weighs nothing is never the one.
  Token At(double share) const;

 private:
  static constexpr size_t kRunTokens = 256;

  std::span<const float> Run(size_t index) const;

  std::span<const float> scores_;
  float highest_;
  float temperature_;
  std::vector<double> weights_before_;  // Before each run, and then before the end.
};

class Sampler {
 public:
  // Every token of `prompt` is in the vocabulary.
  Sampler(const SamplingOptions& options, std::span<const Token> prompt);

  // A logit that is NaN counts as minus infinity. Log-probabilities are finite: at least -9999.
  Sample Next(std::span<const float> logits);

  // The three parts of Next, for a caller that rules tokens out. Scores are logits with bias and
  // penalties, and are valid until this thread next asks any sampler for some.
  std::span<const float> Scores(std::span<const float> logits);
  Token Choose(std::span<const float> scores);
  Sample Take(std::span<const float> logits, Token token);

 private:
  std::span<const float> Penalize(std::span<const float> logits) const;
  Token Draw(std::span<const float> scores, float highest);
  std::span<llama_token_data> Candidates(std::span<const float> scores, float highest,
                                         float lowest) const;

  SamplingOptions options_;
  std::mt19937_64 random_;
  std::vector<std::unique_ptr<llama_sampler, void (*)(llama_sampler*)>> filters_;
  std::unordered_map<Token, int32_t> times_generated_;  // 0 for a token only in the prompt.
  std::vector<Token> prompt_;  // Until the first token: a request may be queued for long.
};

}  // namespace kvkeep
