#include <gmock/gmock.h>

#include "tools/gate/gate_queue.h"
#include "tools/gate/upstream_load.h"

namespace kvkeep {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;

double Usage(std::string_view page) {
  return ParseUpstreamLoad(page).value_or(UpstreamLoad{.usage = -1}).usage;
}

TEST(UpstreamLoadTest, PrefersTheNewestNameThatHasANumber) {
  const std::string nim = "gpu_cache_usage_perc{model_name=\"m\"} 0.75\n";
  const std::string old = "vllm:gpu_cache_usage_perc 0.5\n";
  EXPECT_EQ(Usage(nim), 0.75);
  EXPECT_EQ(Usage(nim + old), 0.5);
  EXPECT_EQ(Usage(nim + old + "vllm:kv_cache_usage_perc 0.25"), 0.25);
  EXPECT_EQ(Usage(nim + old + "vllm:kv_cache_usage_perc NaN"), 0.5);
}

TEST(UpstreamLoadTest, TakesTheHighestSeriesWhateverItsLabelsHold) {
  const auto reading = ParseUpstreamLoad(
      "# HELP vllm:kv_cache_usage_perc 1 means all\r\n"
      "vllm:kv_cache_usage_perc{engine=\"0\"} NaN\r\n"
      "vllm:kv_cache_usage_perc{model=\"a} 0.99 \\\"} 0.98 \\\\\",} 5e-1 1700000000000\r\n"
      "\r\n"
      "vllm:kv_cache_usage_perc {engine=\"2\"}\t0.125\r\n"
      "vllm:kv_cache_usage_perc_max 1\r\n"
      "vllm:num_requests_waiting_by_reason{reason=\"x\"} 9\r\n"
      "vllm:num_requests_waiting{engine=\"0\"} 3.0\r\n"
      "vllm:num_requests_waiting{engine=\"1\"} 0.0\r\n");
  ASSERT_TRUE(reading);
  EXPECT_EQ(reading->usage, 0.5);
  EXPECT_EQ(reading->waiting, 3);
}

TEST(UpstreamLoadTest, WhatIsNoShareIsUnreadableAndNeverZero) {
  for (const char* rest : {"", " ", " NaN", " +Inf", " -1", " 0,5", "{a=\"b} 0", "{a=\"\\"}) {
    EXPECT_FALSE(ParseUpstreamLoad(std::string("vllm:kv_cache_usage_perc") + rest)) << rest;
  }
  EXPECT_EQ(Usage("vllm:kv_cache_usage_perc 0"), 0);
}

class GateQueueTest : public testing::Test {
 protected:
  RequestId Add(int32_t priority, const std::string& tenant = "a", int64_t bytes = 100) {
    const RequestId id{++count};
    queue.Add({id, priority, tenant, now}, bytes);
    return id;
  }

  RequestId AddBatch(int32_t priority, int32_t sequences, const std::string& tenant = "a") {
    const RequestId id{++count};
    queue.Add(
        {.id = id, .priority = priority, .tenant = tenant, .arrived_at = now, .count = sequences},
        100);
    return id;
  }

  void AddBacklog(int size) {
    while (size-- > 0) Add(1);
  }

  std::vector<RequestId> Started() { return queue.Decide(now).started; }

  std::vector<RequestId> StartedAt(double usage, double waiting = 0) {
    queue.Observe(UpstreamLoad{usage, waiting});
    return Started();
  }

  GateQueue queue{{}, 256};
  Instant now;
  uint64_t count = 0;
};

TEST_F(GateQueueTest, BackgroundWorkStopsAtTheWatermarkAndResumesWellBelowIt) {
  AddBacklog(9);
  EXPECT_THAT(StartedAt(0.87), SizeIs(1));
  EXPECT_THAT(StartedAt(0.88), IsEmpty());
  EXPECT_THAT(StartedAt(0.85), IsEmpty());
  const RequestId interactive = Add(0);
  EXPECT_THAT(Started(), ElementsAre(interactive));
  EXPECT_THAT(StartedAt(0.7, /*waiting=*/1), IsEmpty());
  EXPECT_THAT(StartedAt(0.7), SizeIs(1));
}

TEST_F(GateQueueTest, ALoadThatStandsStillReleasesOneRequestAReading) {
  AddBacklog(99);
  for (int reading = 0; reading < 9; ++reading) {
    EXPECT_THAT(StartedAt(0), SizeIs(1));
    EXPECT_THAT(Started(), IsEmpty());
  }
}

TEST_F(GateQueueTest, ABacklogFillsTheUpstreamQuicklyAndBarelyPassesTheWatermark) {
  constexpr double kUsageOfOne = 0.007;
  AddBacklog(999);
  for (int reading = 0; reading < 16; ++reading) {
    StartedAt(kUsageOfOne * queue.running().background);
  }
  EXPECT_NEAR(kUsageOfOne * queue.running().background, 0.88, kUsageOfOne);
}

TEST_F(GateQueueTest, BackgroundWorkLeavesSlotsEvenWhenItHasAged) {
  queue = GateQueue({}, 4);
  AddBacklog(9);
  for (int reading = 0; reading < 9; ++reading) StartedAt(0);
  now += 1min;
  EXPECT_THAT(StartedAt(0), IsEmpty());
  EXPECT_EQ(queue.running().background, 3);
  const RequestId first = Add(0);
  Add(0);
  EXPECT_THAT(Started(), ElementsAre(first));
}

TEST_F(GateQueueTest, AgedRequestsPassOneAtATimeButNotBlindly) {
  const RequestId first = Add(1);
  const RequestId second = Add(1);
  EXPECT_EQ(queue.NextDeadline(now), now + 30s);
  now += 29s;
  EXPECT_THAT(StartedAt(1), IsEmpty());
  now += 1s;
  EXPECT_THAT(Started(), ElementsAre(first));
  EXPECT_THAT(StartedAt(1), IsEmpty());
  EXPECT_GT(queue.NextDeadline(now), now);
  queue.Remove(first);
  queue.Observe(std::nullopt);
  EXPECT_THAT(Started(), IsEmpty());
  EXPECT_THAT(StartedAt(1), ElementsAre(second));
}

TEST_F(GateQueueTest, TenantsTakeTurns) {
  const RequestId first = Add(0, "a");
  const RequestId third = Add(0, "a");
  const RequestId second = Add(0, "b");
  EXPECT_THAT(Started(), ElementsAre(first, second, third));
}

TEST_F(GateQueueTest, AFullQueueDropsBackgroundWorkFirst) {
  queue = GateQueue({.max_waiting_requests = 1}, 1);
  Add(0);
  const RequestId background = Add(1);
  EXPECT_THAT(queue.Decide(now).overflowed, IsEmpty());
  Add(0);
  EXPECT_THAT(queue.Decide(now).overflowed, ElementsAre(background));
}

TEST_F(GateQueueTest, ABatchTakesASlotForEachSequenceAndIsPassedUntilItAges) {
  queue = GateQueue({}, 8);
  const RequestId first = AddBatch(0, 5);
  const RequestId second = AddBatch(0, 5);
  const RequestId single = Add(0, "b");
  EXPECT_THAT(Started(), ElementsAre(first, single));
  EXPECT_EQ(queue.running().interactive, 6);
  EXPECT_EQ(queue.waiting().interactive, 5);
  now += 30s;
  const RequestId late = Add(0, "a");
  EXPECT_THAT(Started(), IsEmpty());
  queue.Remove(first);
  EXPECT_THAT(Started(), ElementsAre(second, late));
}

TEST_F(GateQueueTest, AnAgedBatchHoldsOtherTenantsBackOnlyIfItIsSmall) {
  for (const int32_t sequences : {2, 8}) {
    queue = GateQueue({}, 8);
    AddBatch(0, 7, "c");
    AddBatch(0, sequences);
    EXPECT_THAT(Started(), SizeIs(1));
    now += 30s;
    Add(0, "b");
    EXPECT_THAT(Started(), SizeIs(sequences == 8 ? 1 : 0));
  }
}

TEST_F(GateQueueTest, UsageThatIsNotTheGatesOwnSaysNothingOfABatchsSize) {
  const RequestId batch = AddBatch(1, 2);
  AddBatch(1, 2);
  EXPECT_THAT(StartedAt(0.35), ElementsAre(batch));
}

TEST_F(GateQueueTest, BackgroundBatchesLeaveSlotsEvenWhenTheyHaveAged) {
  queue = GateQueue({}, 8);
  const RequestId first = AddBatch(1, 4);
  AddBatch(1, 4);
  EXPECT_THAT(StartedAt(0), ElementsAre(first));
  now += 1min;
  const RequestId interactive = Add(0, "b");
  EXPECT_THAT(StartedAt(0), ElementsAre(interactive));
}

TEST_F(GateQueueTest, ABackgroundBatchWaitsForRoomForAllOfIt) {
  Add(0);
  EXPECT_THAT(Started(), SizeIs(1));
  const RequestId batch = AddBatch(1, 20);
  EXPECT_THAT(StartedAt(0.1), IsEmpty());
  EXPECT_THAT(StartedAt(0.01), ElementsAre(batch));
}

TEST_F(GateQueueTest, AFullQueueRefusesTheTenantWithMostSequences) {
  queue = GateQueue({.max_waiting_requests = 8}, 8);
  AddBatch(0, 8);
  EXPECT_THAT(Started(), SizeIs(1));
  const RequestId batch = AddBatch(0, 7);
  Add(0, "b");
  Add(0, "b");
  EXPECT_THAT(queue.Decide(now).overflowed, ElementsAre(batch));
}

TEST_F(GateQueueTest, WaitingBodiesAreBounded) {
  Add(1, "a", GateQueue::kMaxWaitingBytes);
  const RequestId last = Add(1, "a", 1);
  EXPECT_THAT(queue.Decide(now).overflowed, ElementsAre(last));
}

}  // namespace
}  // namespace kvkeep
