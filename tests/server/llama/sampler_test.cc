#include "server/llama/sampler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace kvkeep {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::Pointwise;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
const std::vector<float> kLogits = {std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};

std::vector<Token> Draw(const SamplingOptions& options, const std::vector<float>& logits, int count,
                        const std::vector<Token>& prompt = {}) {
  Sampler sampler(options, prompt);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = sampler.Next(logits).chosen.token;
  return tokens;
}

std::vector<double> Shares(SamplingOptions options) {
  constexpr int kDraws = 20000;
  options.seed = 1;
  std::vector<double> shares(kLogits.size());
  for (const Token token : Draw(options, kLogits, kDraws)) shares.at(token) += 1.0 / kDraws;
  return shares;
}

auto Near(const std::vector<double>& shares) { return Pointwise(DoubleNear(0.015), shares); }

TEST(SamplerTest, GreedyTakesTheFirstOfTheLikeliest) {
  EXPECT_THAT(Draw({.temperature = 0}, {1, 5, 5, 2}, 10), Each(1));
}

TEST(SamplerTest, DrawsFromTheTemperedDistribution) {
  EXPECT_THAT(Shares({}), Near({0.1, 0.4, 0.2, 0.3}));
  EXPECT_THAT(Shares({.temperature = 0.5}), Near({1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0}));
}

TEST(SamplerTest, FiltersKeepOnlyTheLikeliest) {
  EXPECT_THAT(Shares({.top_k = 2}), Near({0, 4 / 7.0, 0, 3 / 7.0}));
  EXPECT_THAT(Shares({.top_p = 0.75}), Near({0, 4 / 9.0, 2 / 9.0, 3 / 9.0}));
  EXPECT_THAT(Shares({.min_p = 0.6}), Near({0, 4 / 7.0, 0, 3 / 7.0}));
}

TEST(SamplerTest, TopPSeesWhatTemperatureAndTopKLeave) {
  EXPECT_THAT(Shares({.top_p = 0.5}), Near({0, 4 / 7.0, 0, 3 / 7.0}));
  EXPECT_THAT(Shares({.temperature = 0.5, .top_p = 0.5}), Near({0, 1, 0, 0}));
  EXPECT_THAT(Shares({.top_p = 0.5, .top_k = 2}), Near({0, 1, 0, 0}));
}

TEST(SamplerTest, OnlyTheRepetitionPenaltyCountsThePrompt) {
  const std::vector<float> logits = {3, 2.5, 0.2};
  EXPECT_THAT(Draw({.temperature = 0, .presence_penalty = 1}, logits, 4, {0}),
              ElementsAre(0, 1, 0, 0));
  EXPECT_THAT(Draw({.temperature = 0, .frequency_penalty = 1}, logits, 7, {0}),
              ElementsAre(0, 1, 0, 1, 0, 1, 2));
  EXPECT_THAT(Draw({.temperature = 0, .repetition_penalty = 2}, logits, 3, {0}),
              ElementsAre(1, 0, 0));
  EXPECT_THAT(Draw({.temperature = 0, .repetition_penalty = 2}, {-1, -1.5}, 1, {0}),
              ElementsAre(1));
}

TEST(SamplerTest, EveryBitOfTheSeedCounts) {
  const std::vector<Token> base = Draw({.seed = 0}, kLogits, 64);
  EXPECT_EQ(Draw({.seed = 0}, kLogits, 64), base);
  for (int bit = 0; bit < 64; ++bit) {
    EXPECT_NE(Draw({.seed = int64_t{1} << bit}, kLogits, 64), base) << bit;
  }
  EXPECT_NE(Draw({}, kLogits, 64), Draw({}, kLogits, 64));
}

TEST(SamplerTest, OtherSamplersDoNotDisturbASeededOne) {
  const SamplingOptions options{.top_p = 0.8, .frequency_penalty = 0.1, .seed = 7};
  Sampler sampler(options, {});
  Sampler other({.top_k = 3, .presence_penalty = 1}, {});
  for (const Token expected : Draw(options, kLogits, 64)) {
    other.Next(std::vector<float>(100));
    EXPECT_EQ(sampler.Next(kLogits).chosen.token, expected);
  }
}

TEST(SamplerTest, ExtremeSettingsMeanWhatTheirLimitsDo) {
  const float tiny = std::numeric_limits<float>::denorm_min();
  EXPECT_THAT(Shares({.temperature = tiny}), Near({0, 1, 0, 0}));
  EXPECT_THAT(Shares({.temperature = 1e30}), Near({0.25, 0.25, 0.25, 0.25}));
  EXPECT_THAT(Shares({.top_p = tiny}), Near({0, 1, 0, 0}));
  EXPECT_THAT(Shares({.min_p = 1}), Near({0, 1, 0, 0}));
  EXPECT_THAT(Shares({.top_k = std::numeric_limits<int32_t>::max()}), Near({0.1, 0.4, 0.2, 0.3}));
  EXPECT_THAT(Draw({.repetition_penalty = tiny}, {2, 1}, 5, {1}), Each(1));
}

TEST(SamplerTest, TopKWorksOnEitherSideOfLibllamasBucketSort) {
  std::vector<float> logits(5000);
  for (size_t token = 0; token < logits.size(); ++token) logits[token] = token * 1e-4F;
  for (const int32_t top_k : {100, 1000}) {
    EXPECT_THAT(Draw({.top_k = top_k, .seed = 1}, logits, 100), Each(testing::Ge(5000 - top_k)));
  }
}

TEST(SamplerTest, TopPCutsANearlyFlatDistributionAtTheRightToken) {
  std::vector<float> logits(100);
  for (size_t token = 0; token < logits.size(); ++token) logits[token] = token * 1e-3F;
  // The 49 likeliest have 50.2% of the weight, and the 48 likeliest 49.2%.
  EXPECT_EQ(std::ranges::min(Draw({.top_p = 0.5, .seed = 1}, logits, 2000)), 51);
}

TEST(SamplerTest, TopPCountsTheWeightOfTokensTooLightToBeInIt) {
  // The third token is needed only because of the tail, which has 4% of the weight.
  std::vector<float> logits(1003, std::log(0.04F / 1000));
  logits[0] = std::log(0.6F);
  logits[1] = std::log(0.28F);
  logits[2] = std::log(0.08F);
  EXPECT_EQ(std::ranges::max(Draw({.top_p = 0.9, .seed = 1}, logits, 500)), 2);
  EXPECT_EQ(std::ranges::max(Draw({.top_p = 0.87, .seed = 1}, logits, 500)), 1);
  EXPECT_GT(std::ranges::max(Draw({.top_p = 0.99, .seed = 1}, logits, 500)), 2);
}

TEST(SamplerTest, LogitsThatAreNotFiniteGiveATokenAndFiniteLogprobs) {
  for (const auto& [logits, expected] :
       {std::pair<std::vector<float>, Token>{{kNan, 1, -kInfinity}, 1},
        {{1, kNan, kInfinity}, 2},
        {{kNan, kNan, kNan}, 0},
        {{-kInfinity, -kInfinity, -kInfinity}, 0}}) {
    for (const float temperature : {0.0F, 1.0F}) {
      const Sample sample =
          Sampler({.temperature = temperature, .top_p = 0.9, .top_logprobs = 20}, {}).Next(logits);
      EXPECT_EQ(sample.chosen.token, expected);
      EXPECT_TRUE(std::isfinite(sample.chosen.logprob));
      ASSERT_EQ(sample.top.size(), 3);
      for (const TokenLogprob& entry : sample.top) EXPECT_TRUE(std::isfinite(entry.logprob));
    }
  }
}

TEST(SamplerTest, LogprobsAreTheModelsOwn) {
  const std::vector<Token> prompt = {1};
  const Sample sample =
      Sampler({.temperature = 0, .repetition_penalty = 2, .top_logprobs = 2}, prompt).Next(kLogits);
  EXPECT_EQ(sample.chosen.token, 3);
  EXPECT_NEAR(sample.chosen.logprob, std::log(0.3), 1e-6);
  ASSERT_EQ(sample.top.size(), 2);
  EXPECT_EQ(sample.top[0].token, 1);
  EXPECT_NEAR(sample.top[0].logprob, std::log(0.4), 1e-6);
  EXPECT_EQ(sample.top[1].token, 3);
}

}  // namespace
}  // namespace kvkeep
