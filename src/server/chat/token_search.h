// Samples one token among those that a grammar allows, and has as few checked as it can.
//
// Checking the whole vocabulary is slow. A model mostly picks an allowed token by itself, and
// nearly always once the likeliest of those that are refused are out of its way.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/llama/sampler.h"

namespace kvkeep {

class TokenSearch {
 public:
  // Takes those of the last candidates that are allowed, in their order, and at first none. Returns
  // the next candidates, or none when the search is over.
  std::vector<Token> Next(Sampler& sampler, std::span<const float> logits,
                          const std::vector<Token>& allowed);

  // Once it is over. Nothing if no token is allowed.
  std::optional<Token> chosen() const { return chosen_; }

 private:
  enum class Asked { kNothing, kFirstDraw, kLikeliest, kSecondDraw, kAll };

  Asked asked_ = Asked::kNothing;
  std::vector<Token> likeliest_;
  std::optional<Token> chosen_;
};

}  // namespace kvkeep
