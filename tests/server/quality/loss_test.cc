#include "server/quality/loss.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

namespace kvkeep::quality {
namespace {

std::vector<float> LogitsOf(std::vector<float> probabilities, float shift = 0) {
  for (float& value : probabilities) value = std::log(value) + shift;
  return probabilities;
}

TEST(LossTest, FollowsTheDefinitionsWhateverTheLogitsOffset) {
  const Prediction reference(LogitsOf({0.5, 0.25, 0.25}, 200));
  Loss loss;
  loss.Add(reference, LogitsOf({0.1, 0.8, 0.1}, -200), 1);
  const double kl = 0.5 * std::log(5) + 0.25 * std::log(0.25 / 0.8) + 0.25 * std::log(2.5);
  EXPECT_NEAR(loss.kl(), kl, 1e-4);

  Loss none;
  none.Add(reference, LogitsOf({0.5, 0.25, 0.25}, 200), 2);
  EXPECT_EQ(none.kl(), 0);
  loss += none;
  EXPECT_NEAR(loss.kl(), kl / 2, 1e-4);
  EXPECT_NEAR(loss.kl_standard_error(), kl / 2, 1e-4);
  EXPECT_EQ(loss.top_token_agreement(), 0.5);
  EXPECT_NEAR(loss.perplexity(), 1 / std::sqrt(0.8 * 0.25), 1e-3);
}

TEST(LossTest, IgnoresTokensThatBothRuleOut) {
  Loss loss;
  loss.Add(Prediction(LogitsOf({0, 0.5, 0.5})), LogitsOf({0, 0.25, 0.75}), 1);
  EXPECT_NEAR(loss.kl(), 0.5 * std::log(4.0 / 3), 1e-6);
}

TEST(LossTest, BrokenLogitsAreAnInfiniteLoss) {
  using Limits = std::numeric_limits<float>;
  for (const float broken : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
    Loss loss;
    loss.Add(Prediction(LogitsOf({0.5, 0.5})), std::vector{0.0F, broken}, 0);
    EXPECT_EQ(loss.kl(), Limits::infinity()) << broken;
  }
}

}  // namespace
}  // namespace kvkeep::quality
