#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "lib/attention/support.h"
#include "server/matmul/rows.h"

namespace kvkeep::kernels {
namespace {

TEST(LogitsTest, FindsTheFirstOfTheLargestAtEveryPlace) {
  ForEachTarget([] {
    for (const int64_t size : {1, 3, 16, 37}) {
      for (int64_t index = 0; index < size; ++index) {
        std::vector<float> logits(size, -9);
        for (int64_t i = 0; i < size; i += 3) logits[i] = NAN;
        logits[index] = logits.back() = -2;
        logits.push_back(5);  // Past the end.
        ASSERT_EQ(IndexOfLargest(std::span(logits).first(size)), index) << size;
      }
    }
    EXPECT_EQ(IndexOfLargest(std::vector<float>{NAN, -INFINITY, NAN}), 0);
    EXPECT_EQ(IndexOfLargest(std::vector<float>{NAN, 1, INFINITY}), 2);
  });
}

TEST(LogitsTest, WeightsAreTemperedExponentialsAndStopAtTheEnd) {
  constexpr float kPastTheEnd = 7;
  ForEachTarget([&] {
    for (const int64_t size : {1, 5, 16, 171}) {
      const std::vector<float> logits = RandomFloats(size, 1);
      const float highest = std::ranges::max(logits);
      std::vector<float> weights(size + 1, kPastTheEnd);
      const float sum = WeighLogits(logits, highest, 0.25F, weights.data());
      ASSERT_EQ(weights.back(), kPastTheEnd);
      weights.pop_back();
      for (int64_t i = 0; i < size; ++i) {
        ASSERT_NEAR(weights[i] / std::exp(4.0 * (logits[i] - highest)), 1, 4e-6);
      }
      EXPECT_NEAR(sum / std::accumulate(weights.begin(), weights.end(), 0.0), 1, 1e-6);
    }
  });
}

TEST(LogitsTest, NanAndMinusInfinityWeighNothing) {
  ForEachTarget([] {
    std::vector<float> weights(4);
    EXPECT_EQ(WeighLogits(std::vector<float>{NAN, 3, -INFINITY, -1e30F}, 3, 1, weights.data()), 1);
    EXPECT_EQ(weights, (std::vector<float>{0, 1, 0, 0}));
  });
}

}  // namespace
}  // namespace kvkeep::kernels
