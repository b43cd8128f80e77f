#include "lib/attention/team.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <thread>
#include <vector>

#include "lib/attention/run_team.h"

namespace kvkeep::kernels {
namespace {

// `for_each(worker, tasks, body)` runs rounds of 0 to 39 tasks.
template <typename ForEach>
void ExpectEveryTaskRunOnce(const ForEach& for_each) {
  for (const int32_t threads : {1, 2, 7}) {
    std::deque<std::vector<std::atomic<int>>> rounds;
    for (int tasks = 0; tasks < 40; ++tasks) rounds.emplace_back(tasks);
    RunTeam(threads, [&](Worker worker) {
      for (auto& runs : rounds) {
        for_each(worker, std::ssize(runs), [&](int64_t task) { ++runs[task]; });
        for (const auto& count : runs) EXPECT_EQ(count, 1);
      }
    });
  }
}

TEST(Team, EveryTaskHasRunOnceWhenAnyThreadReturns) {
  ExpectEveryTaskRunOnce(
      [](Worker worker, int64_t tasks, const auto& body) { worker.ForEach(tasks, body); });
  ExpectEveryTaskRunOnce(
      [](Worker worker, int64_t tasks, const auto& body) { worker.ForEachNear(tasks, body); });
}

TEST(Team, ANeighbourFinishesTheShareOfAThreadThatIsHeldUp) {
  constexpr int64_t kTasks = 20;
  std::atomic<bool> held = false;
  std::atomic<int64_t> done = 0;
  std::vector<int32_t> run_by(kTasks, -1);
  RunTeam(2, [&](Worker worker) {
    if (worker.index() == 1) held.wait(false);
    worker.ForEachNear(kTasks, [&](int64_t task) {
      if (task == 0) {
        held = true;
        held.notify_one();
        while (done < kTasks - 1) std::this_thread::yield();
      }
      run_by[task] = worker.index();
      ++done;
    });
  });
  EXPECT_EQ(run_by[0], 0);
  EXPECT_EQ(std::ranges::count(run_by, 1), kTasks - 1);
}

}  // namespace
}  // namespace kvkeep::kernels
