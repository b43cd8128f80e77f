#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "server/chat/reply_constraint.h"

namespace kvkeep {
namespace {

std::optional<Token> SearchFor(Sampler& sampler, std::span<const float> logits,
                               const std::function<bool(Token)>& refuses) {
  TokenSearch search;
  for (std::vector<Token> tokens; !(tokens = search.Next(sampler, logits, tokens)).empty();) {
    std::erase_if(tokens, refuses);
  }
  return search.chosen();
}

TEST(TokenSearchTest, ChecksTheWholeVocabularyOnlyIfNoLikelyTokenIsAllowed) {
  std::vector<float> logits(4096);
  for (size_t token = 0; token < logits.size(); ++token) logits[token] = -static_cast<float>(token);
  logits[7] = NAN;
  for (const Token first_allowed : {0, 10, 4000, 4096}) {
    size_t seen = 0;
    Sampler greedy({.temperature = 0}, {});
    const std::optional<Token> chosen = SearchFor(greedy, logits, [&](Token token) {
      ++seen;
      return token < first_allowed;
    });
    EXPECT_EQ(chosen.value_or(4096), first_allowed);
    EXPECT_EQ(seen < 300, first_allowed <= 10);
  }
}

TEST(TokenSearchTest, AllowedTokensKeepTheirOdds) {
  constexpr int kDraws = 4000;
  std::vector<float> logits(512, -1);
  std::fill_n(logits.begin(), 256, 0.0F);
  Sampler sampler({.seed = 1}, {});
  int likelier = 0;
  for (int draw = 0; draw < kDraws; ++draw) {
    const Token token =
        SearchFor(sampler, logits, [](Token each) { return each % 8 != 0; }).value();
    ASSERT_EQ(token % 8, 0);
    likelier += token < 256 ? 1 : 0;
  }
  EXPECT_NEAR(static_cast<double>(likelier) / kDraws, 1 / (1 + std::exp(-1)), 0.025);
}

}  // namespace
}  // namespace kvkeep
