#include "tools/bench/sweep.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace kvkeep::bench {
namespace {

using ::testing::ElementsAre;

Step StepAt(double working_set, double warm_p95_ms) {
  return {.load = {.working_set = static_cast<int32_t>(working_set)},
          .summary = {.succeeded = 40, .ttft_ms = {.warm = {.count = 30, .p95 = warm_p95_ms}}}};
}

// Working sets of 1, 2, 3 and so on.
Run SweepOf(const std::vector<double>& warm_p95s_ms) {
  Run run = {.workload = {.kind = WorkloadKind::kRag}, .sweep = SweepKind::kWorkingSet};
  for (const double p95 : warm_p95s_ms) run.steps.push_back(StepAt(run.steps.size() + 1.0, p95));
  return run;
}

double FirstPastTheCliff(const Run& run) { return FindCliff(run).value_or(Cliff{}).after; }

// The values that a sweep visits on a server that holds `capacity` documents.
std::vector<double> Search(int32_t capacity, Settings settings = {}) {
  settings.workload.kind = WorkloadKind::kRag;
  settings.sweep = SweepKind::kWorkingSet;
  Run run = SweepOf({});
  std::vector<double> visited;
  std::optional<double> value = LoadAt(settings, 0).working_set;
  for (; value; value = NextSweepValue(settings, run)) {
    visited.push_back(*value);
    run.steps.push_back(StepAt(*value, *value > capacity ? 900 : 50));
    std::ranges::sort(run.steps, {}, [](const Step& step) { return step.load.working_set; });
  }
  return visited;
}

TEST(Cliff, IsWhereWarmLatencyJumpsAndStays) {
  const Cliff cliff = FindCliff(SweepOf({50, 60, 55, 800, 900})).value();
  EXPECT_EQ(cliff.before, 3);
  EXPECT_EQ(cliff.after, 4);
  EXPECT_EQ(FirstPastTheCliff(SweepOf({50, 400, 55, 60, 900})), 5);
  EXPECT_EQ(FirstPastTheCliff(SweepOf({50, 100, 200, 400})), 3);
}

TEST(Cliff, IsNotASpikeADriftOrAFewMilliseconds) {
  EXPECT_FALSE(FindCliff(SweepOf({50, 900, 60})));
  EXPECT_FALSE(FindCliff(SweepOf({50, 70, 100, 140})));
  EXPECT_FALSE(FindCliff(SweepOf({1, 2, 8})));
  EXPECT_FALSE(FindCliff(SweepOf({900})));
}

TEST(Cliff, IsNotHiddenByRefusingTheRequestsThatWouldBeSlow) {
  bench::Run run = SweepOf({50, 50, 50});
  run.steps[2].summary.failed = 1;
  EXPECT_FALSE(FindCliff(run));
  run.steps[2].summary.failed = 10;
  EXPECT_EQ(FirstPastTheCliff(run), 3);
  run.steps[0].summary.failed = run.steps[1].summary.failed = 10;
  EXPECT_FALSE(FindCliff(run));
}

TEST(Cliff, OfUniquePromptsIsInColdLatency) {
  bench::Run run = SweepOf({50, 900});
  for (Step& step : run.steps) std::swap(step.summary.ttft_ms.cold, step.summary.ttft_ms.warm);
  EXPECT_FALSE(FindCliff(run));
  run.workload.kind = WorkloadKind::kUnique;
  EXPECT_EQ(FirstPastTheCliff(run), 2);
}

TEST(Sweep, DoublesConfirmsAndNarrows) {
  EXPECT_THAT(Search(11), ElementsAre(1, 2, 4, 8, 16, 32, 12, 10));
  EXPECT_THAT(Search(1), ElementsAre(1, 2, 4));
  EXPECT_THAT(Search(7, {.load = {.working_set = 5}}), ElementsAre(5, 10, 20, 7, 8));
}

TEST(Sweep, EndsWithoutACliff) {
  EXPECT_EQ(Search(1'000'000).back(), 1024);
  EXPECT_THAT(Search(1'000'000, {.load = {.requests = 8}}), ElementsAre(1, 2, 4));
}

}  // namespace
}  // namespace kvkeep::bench
