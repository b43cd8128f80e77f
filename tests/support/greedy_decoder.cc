#include "support/greedy_decoder.h"

#include <algorithm>

#include "lib/base/check.h"

namespace kvkeep {

Decoder::Choice GreedyDecoder::Next(std::span<const float> logits) {
  KVKEEP_CHECK(!reply_->outcome);
  reply_->tokens.push_back(static_cast<Token>(std::ranges::max_element(logits) - logits.begin()));
  return {.token = reply_->tokens.back()};
}

void GreedyDecoder::Finish(const Outcome& outcome) {
  KVKEEP_CHECK(!reply_->outcome);
  reply_->outcome = outcome;
}

}  // namespace kvkeep
