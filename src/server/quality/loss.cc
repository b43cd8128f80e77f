#include "server/quality/loss.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace kvkeep::quality {

Prediction::Prediction(std::span<const float> logits) : weights_(logits.size()) {
  const float* row = logits.data();
  const auto size = static_cast<Token>(logits.size());
  for (Token token = 1; token < size; ++token) {
    if (row[token] > row[top_]) top_ = token;
  }
  float* weights = weights_.data();
  for (Token token = 0; token < size; ++token) {
    weights[token] = std::exp(row[token] - row[top_]);
    total_weight_ += weights[token];
  }
  log_total_ = row[top_] + std::log(total_weight_);
  expected_logit_ = Expect(logits);
}

double Prediction::Expect(std::span<const float> logits) const {
  const float* row = logits.data();
  const float* weights = weights_.data();
  double sum = 0;
  for (size_t token = 0, size = logits.size(); token < size; ++token) {
    // A token that is ruled out has a logit of minus infinity.
    if (weights[token] != 0) sum += double{weights[token]} * row[token];
  }
  return sum / total_weight_;
}

// In this order, equal logits give exactly 0.
double Prediction::Divergence(const Prediction& other, std::span<const float> other_logits) const {
  const double nats = (expected_logit_ - Expect(other_logits)) + (other.log_total_ - log_total_);
  return std::isnan(nats) ? std::numeric_limits<double>::infinity() : std::max(nats, 0.0);
}

void Loss::Add(const Prediction& reference, std::span<const float> logits, Token next) {
  const Prediction prediction(logits);
  const double kl = reference.Divergence(prediction, logits);
  ++positions_;
  agreements_ += prediction.top() == reference.top() ? 1 : 0;
  kl_sum_ += kl;
  kl_square_sum_ += kl * kl;
  log_probability_sum_ += prediction.LogProbability(logits, next);
}

Loss& Loss::operator+=(const Loss& other) {
  positions_ += other.positions_;
  agreements_ += other.agreements_;
  kl_sum_ += other.kl_sum_;
  kl_square_sum_ += other.kl_square_sum_;
  log_probability_sum_ += other.log_probability_sum_;
  return *this;
}

double Loss::kl() const { return kl_sum_ / positions_; }

double Loss::kl_standard_error() const {
  if (positions_ < 2 || std::isinf(kl_sum_)) return 0;
  return std::sqrt(std::max(kl_square_sum_ / positions_ - kl() * kl(), 0.0) / (positions_ - 1));
}

double Loss::top_token_agreement() const { return static_cast<double>(agreements_) / positions_; }

double Loss::perplexity() const { return std::exp(-log_probability_sum_ / positions_); }

}  // namespace kvkeep::quality
