#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "server/llama/sampler.h"

namespace kvkeep {
namespace {

TEST(SoftmaxTest, EachTokenOwnsItsShareInOrder) {
  std::vector<float> scores(700);
  for (size_t token = 0; token < scores.size(); ++token) scores[token] = -0.25F * (token % 7);
  const Softmax softmax(scores, 0, 0.5);
  double before = 0;
  for (Token token = 0; token < std::ssize(scores); ++token) {
    const double weight = std::exp(2.0 * scores[token]);
    ASSERT_EQ(softmax.At((before + 0.01 * weight) / softmax.total_weight()), token);
    ASSERT_EQ(softmax.At((before + 0.99 * weight) / softmax.total_weight()), token);
    before += weight;
  }
  EXPECT_NEAR(softmax.total_weight() / before, 1, 1e-6);
}

TEST(SoftmaxTest, NeitherEndIsATokenThatWeighsNothing) {
  for (Token last = 600; last < 640; ++last) {
    std::vector<float> scores(1100, -INFINITY);
    scores[0] = scores[last + 1] = NAN;
    for (Token token = 300; token <= last; ++token) scores[token] = -0.01F * (token - 300);
    const Softmax softmax(scores, 0, 1);
    EXPECT_EQ(softmax.At(0), 300);
    EXPECT_EQ(softmax.At(std::nextafter(1.0, 0.0)), last);
  }
}

}  // namespace
}  // namespace kvkeep
