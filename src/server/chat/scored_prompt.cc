#include "server/chat/scored_prompt.h"

#include <algorithm>
#include <cmath>

namespace kvkeep {

void ScoredPrompt::Score(std::span<const float> logits, Token token, std::span<float> score) {
  const Sample sample = Sampler({.seed = 0, .top_logprobs = alternatives_}, {}).Take(logits, token);
  const auto as_likely = [own = logits[token]](float logit) { return logit >= own; };
  auto next = score.begin();
  *next++ = sample.chosen.logprob;
  *next++ = static_cast<float>(std::ranges::count_if(logits, as_likely));
  for (const TokenLogprob& other : sample.top) {
    *next++ = static_cast<float>(other.token);
    *next++ = other.logprob;
  }
}

Sample ScoredPrompt::At(size_t position, int32_t alternatives) const {
  if (position == 0) return {.chosen = {tokens_.front(), NAN}};
  const std::span<const float> score = ScoreAt(position);
  Sample sample{.chosen = {tokens_[position], score[0]}};
  for (size_t at = 2; at < score.size() && std::ssize(sample.top) < alternatives; at += 2) {
    sample.top.push_back({static_cast<Token>(score[at]), score[at + 1]});
  }
  return sample;
}

}  // namespace kvkeep
