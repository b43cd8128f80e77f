// How far one model's predictions are from a reference's, summed over positions.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kvkeep/token.h"

namespace kvkeep::quality {

// The softmax of one row of logits.
class Prediction {
 public:
  explicit Prediction(std::span<const float> logits);

  Token top() const { return top_; }

  // `logits` are those that it was made from, here and below.
  double LogProbability(std::span<const float> logits, Token token) const {
    return logits[token] - log_total_;
  }

  // KL(this || other), in nats. Infinite if either has no meaning, as with a NaN among its logits.
  double Divergence(const Prediction& other, std::span<const float> other_logits) const;

 private:
  double Expect(std::span<const float> logits) const;

  Token top_ = 0;
  std::vector<float> weights_;  // [token] exp(logit - the top logit)
  double total_weight_ = 0;
  double log_total_ = 0;  // Of exp(logit).
  double expected_logit_ = 0;
};

class Loss {
 public:
  // One position, at which the text goes on with `next`.
  void Add(const Prediction& reference, std::span<const float> logits, Token next);
  Loss& operator+=(const Loss& other);

  int64_t positions() const { return positions_; }
  // The rest need at least one position.
  double kl() const;
  double kl_standard_error() const;
  double top_token_agreement() const;  // From 0 to 1.
  double perplexity() const;

 private:
  int64_t positions_ = 0;
  int64_t agreements_ = 0;
  double kl_sum_ = 0;
  double kl_square_sum_ = 0;
  double log_probability_sum_ = 0;
};

}  // namespace kvkeep::quality
