#include "server/chat/token_search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace kvkeep {
namespace {

constexpr size_t kTokensCheckedFirst = 256;
constexpr float kRuledOut = -std::numeric_limits<float>::infinity();

std::vector<Token> AllTokens(size_t count) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

std::vector<Token> LikeliestTokens(std::span<const float> scores) {
  const auto score = [&](Token token) {
    return std::isnan(scores[token]) ? kRuledOut : scores[token];
  };
  const std::vector<Token> tokens = AllTokens(scores.size());
  std::vector<Token> likeliest(std::min(tokens.size(), kTokensCheckedFirst));
  std::partial_sort_copy(
      tokens.begin(), tokens.end(), likeliest.begin(), likeliest.end(),
      [&](Token a, Token b) { return score(a) > score(b) || (score(a) == score(b) && a < b); });
  return likeliest;
}

}  // namespace

std::vector<Token> TokenSearch::Next(Sampler& sampler, std::span<const float> logits,
                                     const std::vector<Token>& allowed) {
  if ((asked_ == Asked::kFirstDraw || asked_ == Asked::kSecondDraw) && !allowed.empty()) {
    chosen_ = allowed.front();
    return {};
  }
  const std::span<const float> scores = sampler.Scores(logits);
  std::vector<float> kept;
  switch (asked_) {
    case Asked::kNothing:
      asked_ = Asked::kFirstDraw;
      return {sampler.Choose(scores)};
    case Asked::kFirstDraw:
      asked_ = Asked::kLikeliest;
      return likeliest_ = LikeliestTokens(scores);
    case Asked::kLikeliest:
      asked_ = Asked::kSecondDraw;
      kept.assign(scores.begin(), scores.end());
      for (const Token token : likeliest_) kept[token] = kRuledOut;
      for (const Token token : allowed) kept[token] = scores[token];
      return {sampler.Choose(kept)};
    case Asked::kSecondDraw:
      asked_ = Asked::kAll;
      return AllTokens(scores.size());
    case Asked::kAll:
      kept.reserve(allowed.size());
      for (const Token token : allowed) kept.push_back(scores[token]);
      if (!allowed.empty()) chosen_ = allowed[sampler.Choose(kept)];
  }
  return {};
}

}  // namespace kvkeep
