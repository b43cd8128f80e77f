#include "server/http/worker_pool.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <chrono>
#include <future>
#include <memory>

namespace kvkeep {
namespace {

using namespace std::chrono_literals;
using Lane = WorkerPool::Lane;

int OwnNice() { return getpriority(PRIO_PROCESS, gettid()); }

class WorkerPoolTest : public testing::Test {
 protected:
  void TearDown() override { released.set_value(); }

  void Block(const Lane& lane, int jobs) {
    while (jobs-- > 0) pool.Post(lane, [release = release] { release.wait(); });
  }

  // What `job` returns, or -99 if it does not run.
  int ResultOf(const Lane& lane, const std::function<int()>& job) {
    const auto result = std::make_shared<std::promise<int>>();
    std::future<int> future = result->get_future();
    pool.Post(lane, [result, job] { result->set_value(job()); });
    return future.wait_for(60s) == std::future_status::ready ? future.get() : -99;
  }

  bool Runs(const Lane& lane) {
    return ResultOf(lane, [] { return 1; }) == 1;
  }

  std::promise<void> released;
  std::shared_future<void> release = released.get_future();
  WorkerPool pool{/*lowers_slow_jobs=*/true};
};

TEST_F(WorkerPoolTest, ASmallRequestAndAReplyPassTheirOwnTenantsHugeRequests) {
  Block(Lane::ForRequest("a", 400'000), 8);
  EXPECT_TRUE(Runs(Lane::ForRequest("a", 100)));
  EXPECT_TRUE(Runs(Lane::ForRequest("a", 100'000)));
  EXPECT_TRUE(Runs(Lane::ForReply("a")));
}

TEST_F(WorkerPoolTest, AWorkerIsLeftThoughManyTenantsFillEveryLane) {
  for (const char* tenant : {"a", "b", "c", "d", "e", "f", "g", "h"}) {
    for (size_t bytes = 1; bytes <= 16 << 20; bytes *= 8) Block(Lane::ForRequest(tenant, bytes), 4);
    Block(Lane::ForReply(tenant), 4);
  }
  EXPECT_TRUE(Runs(Lane::ForRequest("newcomer", 100)));
  EXPECT_TRUE(Runs(Lane::ForReply("newcomer")));
}

TEST_F(WorkerPoolTest, ACancelledJobIsFreedAtOnce) {
  const Lane lane = Lane::ForRequest("a", 100);
  Block(lane, 8);
  const auto body = std::make_shared<int>();
  const uint64_t id = pool.Post(lane, [body] {});
  EXPECT_EQ(body.use_count(), 2);
  pool.Cancel(lane, id);
  EXPECT_EQ(body.use_count(), 1);
}

TEST_F(WorkerPoolTest, ASlowJobIsLoweredAndLaterOnesAreNot) {
  const int usual = OwnNice();
  if (usual >= 12) GTEST_SKIP() << "There is no lower priority.";
  const auto spin_until_lowered = [usual] {
    const auto began_at = CpuTime();
    while (OwnNice() == usual && CpuTime() - began_at < 30s) {
    }
    return OwnNice();
  };
  EXPECT_GT(ResultOf(Lane::ForRequest("a", 100), spin_until_lowered), usual);
  for (int i = 0; i < 8; ++i) EXPECT_EQ(ResultOf(Lane::ForRequest("b", 100), OwnNice), usual);
}

TEST_F(WorkerPoolTest, AFloodOfQuickJobsIsLoweredToo) {
  const int usual = OwnNice();
  if (usual >= 12) GTEST_SKIP() << "There is no lower priority.";
  const auto quick = [] {
    const int nice = OwnNice();
    for (const auto began_at = CpuTime(); CpuTime() - began_at < 5ms;) {
    }
    return nice;
  };
  int jobs = 0;
  while (jobs < 4000 && ResultOf(Lane::ForRequest("a", 100), quick) == usual) ++jobs;
  EXPECT_GT(jobs, 0);
  EXPECT_LT(jobs, 4000);
  EXPECT_EQ(ResultOf(Lane::ForRequest("b", 100), OwnNice), usual);
}

}  // namespace
}  // namespace kvkeep
