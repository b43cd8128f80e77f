#include "tools/bench/run.h"

#include <gtest/gtest.h>

#include <numeric>

namespace kvkeep::bench {
namespace {

Sample Success(bool is_warm, double ttft_ms, Usage usage = {}, std::vector<float> gaps_ms = {}) {
  return {.ttft_ms = ttft_ms, .is_warm = is_warm, .usage = usage, .gaps_ms = std::move(gaps_ms)};
}

TEST(Statistics, PercentilesAreByNearestRank) {
  std::vector<double> values(200);
  std::iota(values.rbegin(), values.rend(), 1);
  const Percentiles many = PercentilesOf(values);
  EXPECT_EQ(many.count, 200);
  EXPECT_EQ(many.p50, 100);
  EXPECT_EQ(many.p95, 190);
  EXPECT_EQ(many.p99, 198);
  EXPECT_EQ(PercentilesOf({9, 1, 5}).p50, 5);
  EXPECT_EQ(PercentilesOf({9, 1, 5}).p95, 9);
  EXPECT_FALSE(PercentilesOf({}).p50);
}

TEST(Statistics, SplitsColdFromWarmAndLeavesFailuresOut) {
  const Summary summary = Summarize(
      std::vector<Sample>{Success(false, 900, {100, 0, 3}, {7, 7}),
                          Success(true, 20, {100, 80, 2}, {3}),
                          Success(true, 40, {200, 160, 1}),
                          {.ttft_ms = 1, .is_warm = true, .failure = "timeout", .gaps_ms = {1}}},
      2);
  EXPECT_EQ(summary.succeeded, 3);
  EXPECT_EQ(summary.failed, 1);
  EXPECT_EQ(summary.ttft_ms.cold.p50, 900);
  EXPECT_EQ(summary.ttft_ms.warm.p50, 20);
  EXPECT_EQ(summary.ttft_ms.all.p50, 40);
  EXPECT_EQ(summary.token_gap_ms.warm.p50, 3);
  EXPECT_EQ(summary.token_gap_ms.all.count, 3);
  EXPECT_EQ(summary.requests_per_s, 1.5);
  EXPECT_EQ(summary.output_tokens_per_s, 3);
  EXPECT_EQ(summary.cached_share, 0.6);
  EXPECT_EQ(summary.warm_cached_share, 0.8);
}

TEST(Statistics, WhatTheServerDidNotReportIsAbsentAndNotZero) {
  const Summary silent =
      Summarize(std::vector{Success(false, 1, {100, {}, 5}), Success(true, 1, {100, {}, {}})}, 1);
  EXPECT_EQ(silent.usage.prompt_tokens, 200);
  EXPECT_FALSE(silent.cached_share);
  EXPECT_FALSE(silent.output_tokens_per_s);
  EXPECT_EQ(Summarize(std::vector{Success(true, 1, {100, 0, 5})}, 1).cached_share, 0);
}

TEST(Statistics, AServerThatReportsOnlyItsHitsGetsNoCreditForItsMisses) {
  const std::vector samples = {Success(true, 1, {100, {}, 1}), Success(true, 1, {100, 100, 1})};
  EXPECT_EQ(Summarize(samples, 1).cached_share, 0.5);
}

}  // namespace
}  // namespace kvkeep::bench
