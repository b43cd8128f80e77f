// The distribution over a whole vocabulary. It keeps one sum for each run of tokens, so a draw
// walks only one run. It views the scores.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kvkeep/token.h"

namespace kvkeep {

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

}  // namespace kvkeep
