#include "server/llama/softmax.h"

#include <algorithm>

#include "server/matmul/logits.h"

namespace kvkeep {

Softmax::Softmax(std::span<const float> scores, float highest, float temperature)
    : scores_(scores),
      highest_(highest),
      temperature_(temperature),
      weights_before_((scores.size() + kRunTokens - 1) / kRunTokens + 1) {
  float weights[kRunTokens];
  for (size_t run = 0; run + 1 < weights_before_.size(); ++run) {
    weights_before_[run + 1] =
        weights_before_[run] + kernels::WeighLogits(Run(run), highest, temperature, weights);
  }
}

Token Softmax::At(double share) const {
  const double point = share * total_weight();
  const size_t run = std::ranges::upper_bound(weights_before_, point) - weights_before_.begin() - 1;
  float weights[kRunTokens];
  kernels::WeighLogits(Run(run), highest_, temperature_, weights);
  // The run's sum was rounded, so its weights may not reach the point.
  double remaining = point - weights_before_[run];
  size_t chosen = 0;
  for (size_t i = 0; i < Run(run).size() && remaining >= 0; ++i) {
    if (weights[i] > 0) chosen = i;
    remaining -= weights[i];
  }
  return static_cast<Token>(run * kRunTokens + chosen);
}

std::span<const float> Softmax::Run(size_t index) const {
  const std::span rest = scores_.subspan(index * kRunTokens);
  return rest.first(std::min(rest.size(), kRunTokens));
}

}  // namespace kvkeep
