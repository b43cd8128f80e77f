#include "lib/team/team.h"

#include <gtest/gtest.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "lib/team/cpu_sharing.h"

namespace kvkeep::kernels {
namespace {

using namespace std::chrono_literals;

cpu_set_t Affinity() {
  cpu_set_t cpus;
  EXPECT_EQ(sched_getaffinity(0, sizeof cpus, &cpus), 0);
  return cpus;
}

// With one, helpers leave all to the leader.
bool HasTwoCpus() {
  const cpu_set_t cpus = Affinity();
  return CPU_COUNT(&cpus) > 1;
}

// Runs jobs until a helper takes part in one, and returns its thread.
pthread_t FindHelper(Team& team) {
  for (pthread_t helper = pthread_self();;) {
    team.ForEach(2, [&, leader = pthread_self()](int64_t) {
      if (pthread_self() == leader) return std::this_thread::sleep_for(100us);
      helper = pthread_self();
    });
    if (helper != pthread_self()) return helper;
  }
}

// The counts are plain, so TSan sees whether the team orders their reads and writes.
TEST(Team, EveryTaskHasRunOnceWhenARunReturns) {
  for (const int32_t threads : {1, 2, 7}) {
    Team team(threads);
    for (int64_t round = 0; round < 4000; ++round) {
      const int64_t tasks = round % 40;
      std::vector<int> runs(tasks);
      team.ReadAhead(std::as_bytes(std::span(runs)));
      team.ForEach(tasks, [&](int64_t task) { runs[task] += 1; });
      team.ForEachNear(tasks, [&](int64_t task) { runs[task] *= 2; });
      team.ForEachRange(tasks, round % 7, [&](int64_t first, int64_t end) {
        for (int64_t task = first; task < end; ++task) runs[task] += 3;
      });
      ASSERT_EQ(runs, std::vector(tasks, 5));
    }
  }
}

// These jobs last for many of a helper's turns, so it leaves each and comes back.
TEST(Team, NoTwoThreadsHaveTheSameIndexAtOnce) {
  Team team(5);
  std::vector<int64_t> done(team.threads());
  for (const Sharing sharing : {Sharing::kInTurn, Sharing::kNear}) {
    team.Run(100, sharing, [&](Worker& worker) {
      int64_t count = done.at(worker.index());
      for (; worker.Next(); ++count) std::this_thread::sleep_for(100us);
      done[worker.index()] = count;
    });
  }
  int64_t total = 0;
  for (const int64_t count : done) total += count;
  EXPECT_EQ(total, 200);
}

TEST(Team, OthersFinishTheShareOfAThreadThatIsHeldUp) {
  if (!HasTwoCpus()) GTEST_SKIP() << "needs two CPUs";
  constexpr int64_t kTasks = 20;
  Team team(2);
  std::atomic<int64_t> done = 0;
  std::vector<std::thread::id> run_by(kTasks);
  team.ForEachNear(kTasks, [&](int64_t task) {
    while (task == 0 && done < kTasks - 1) std::this_thread::sleep_for(100us);
    run_by[task] = std::this_thread::get_id();
    ++done;
  });
  EXPECT_LE(std::count(run_by.begin(), run_by.begin() + kTasks / 2, run_by[0]), 1);
}

std::atomic<bool> frozen = false;

void Freeze(int /*signal*/) {
  frozen = true;
  while (frozen) std::this_thread::sleep_for(100us);
}

TEST(Team, GoesOnWithoutAFrozenHelperWhichThenComesBack) {
  if (!HasTwoCpus()) GTEST_SKIP() << "needs two CPUs";
  Team team(2);
  const pthread_t helper = FindHelper(team);
  const auto previous = std::signal(SIGUSR1, Freeze);
  pthread_kill(helper, SIGUSR1);
  while (!frozen) std::this_thread::sleep_for(100us);
  int64_t done = 0;
  for (int round = 0; round < 100; ++round) team.ForEachNear(10, [&](int64_t) { ++done; });
  EXPECT_EQ(done, 1000);
  frozen = false;
  EXPECT_EQ(FindHelper(team), helper);
  std::signal(SIGUSR1, previous);
}

// How often the helpers have been given a CPU, and for how long.
std::string HelpersSchedule() {
  std::string all;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    if (task.path().filename() == std::to_string(gettid())) continue;
    std::string line;
    std::getline(std::ifstream(task.path() / "schedstat"), line);
    all += line;
  }
  return all;
}

TEST(Team, HelpersSleepWhenThereIsNoWork) {
  if (!HelpersSchedule().empty()) GTEST_SKIP() << "a sanitizer has a thread of its own";
  Team team(16);
  if (HasTwoCpus()) FindHelper(team);
  if (HelpersSchedule().empty()) GTEST_SKIP() << "the kernel keeps no statistics";
  bool asleep = false;
  for (int tries = 0; tries < 100 && !asleep; ++tries) {
    const std::string before = HelpersSchedule();
    std::this_thread::sleep_for(100ms);
    asleep = HelpersSchedule() == before;
  }
  EXPECT_TRUE(asleep);
}

TEST(Placement, AHelperWithNoCpuOfItsOwnStaysAwayAndKeepsItsAffinity) {
  std::jthread([] {
    const cpu_set_t all = Affinity();
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    Placement placement(2);
    EXPECT_TRUE(placement.MoveApart(1));  // The leader is nowhere yet.
    placement.Note(0);
    EXPECT_TRUE(placement.IsOnLeadersCpu());
    EXPECT_FALSE(placement.MoveApart(1));

    ASSERT_EQ(sched_setaffinity(0, sizeof all, &all), 0);
    EXPECT_EQ(placement.MoveApart(1), HasTwoCpus());
    const cpu_set_t after = Affinity();
    EXPECT_TRUE(CPU_EQUAL(&after, &all));
  });
}

TEST(StallBudget, ForgivesRareStallsAndRestsAfterFrequentOnes) {
  StallBudget budget(2);
  for (int turn = 0; turn < 1000; ++turn) {
    EXPECT_EQ(budget.Charge(1ms, turn % 20 == 0 ? 3ms : 100us), 0ms);
  }
  EXPECT_EQ(budget.Charge(1ms, 3ms), 0ms);
  EXPECT_EQ(budget.Charge(1ms, 3ms), 120ms);
  EXPECT_EQ(budget.Charge(1ms, 3ms), 120ms);  // One more is enough, until it has made up for them.
  EXPECT_EQ(budget.Charge(1ms, 1h), 400ms);
  EXPECT_EQ(budget.Charge(10ms, 0ms), 0ms);
  EXPECT_EQ(budget.Charge(1ms, 3ms), 0ms);
}

}  // namespace
}  // namespace kvkeep::kernels
