// Tests that need a second process: locking, SIGKILL, and file systems of their own.
#include <gmock/gmock.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>

#include "lib/store/disk/file.h"
#include "lib/store/disk/fixture.h"

namespace kvkeep::disk {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int kCannotMount = 77;

pid_t Fork(const std::function<void()>& body) {
  fflush(stdout);  // Or the child would print it again.
  const pid_t child = fork();
  if (child != 0) return child;
  EXPECT_NO_THROW(body());
  fflush(stdout);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

// The exit code, or minus the signal.
int Wait(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

class ProcessTest : public DiskStoreTest {
 protected:
  // Runs `body` in a child, which alone sees a new file system at `root`.
  void OnFileSystem(const char* type, const char* settings, const std::function<void()>& body) {
    const int code = Wait(Fork([&] {
      const std::string user = "0 " + std::to_string(getuid()) + " 1";
      const std::string group = "0 " + std::to_string(getgid()) + " 1";
      if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) _exit(kCannotMount);
      WriteFile("/proc/self/setgroups", "deny");
      WriteFile("/proc/self/uid_map", user);
      WriteFile("/proc/self/gid_map", group);
      if (mount(type, root.c_str(), type, 0, settings) != 0) _exit(kCannotMount);
      body();
    }));
    if (code == kCannotMount) GTEST_SKIP() << "user namespaces are not allowed here";
    EXPECT_EQ(code, 0);
  }

  // Writes and swaps for ever. After each flush, sends the number of the last block.
  void WriteUntilKilled(int first, int pipe) {
    Open(2 * kMiB);
    for (int number = first;; ++number) {
      WriteEach({number}, 1 + number % 7);
      if (number % 50 != 0) continue;
      ASSERT_TRUE(Swap(0, Secret(0), std::to_string(number)));
      ASSERT_TRUE(store->Flush());
      ASSERT_EQ(write(pipe, &number, sizeof number), sizeof number);
    }
  }
};

TEST_F(ProcessTest, ASecondProcessIsToldWhyNot) {
  Open(kMiB);
  EXPECT_EQ(Wait(Fork([&] { EXPECT_THAT(OpenError(kMiB), HasSubstr("in use by another")); })), 0);
}

TEST_F(ProcessTest, AChildDoesNotKeepTheFolderLocked) {
  Open(kMiB);
  const pid_t child = Fork([] { pause(); });
  store.reset();
  EXPECT_EQ(OpenError(kMiB), "");
  kill(child, SIGKILL);
  Wait(child);
}

TEST_F(ProcessTest, SigkillLeavesOnlyWholeBlocksAndSecrets) {
  constexpr int kPerRound = 20000;
  for (int round = 0; round < 12; ++round) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    const pid_t child = Fork([&] { WriteUntilKilled(round * kPerRound, ends[1]); });
    close(ends[1]);
    int flushed = 0;
    for (int i = 0; i <= round % 4; ++i) EXPECT_GT(read(ends[0], &flushed, sizeof flushed), 0);
    usleep(round * 700);  // Only to vary where the child dies.
    kill(child, SIGKILL);
    ASSERT_EQ(Wait(child), -SIGKILL);
    while (read(ends[0], &flushed, sizeof flushed) > 0) {
    }
    close(ends[0]);

    EXPECT_LE(FolderBytes(), 2 * kMiB);
    Open(2 * kMiB);
    EXPECT_THAT(Read(Range(flushed - 200, 300)), testing::Contains(flushed));
    EXPECT_THAT(std::stoi(Secret(0)), testing::AnyOf(flushed, flushed + 50));
    EXPECT_EQ(store->stats().damaged_entries, 0);
    store.reset();
  }
}

TEST_F(ProcessTest, OnAFullDiskOldBlocksMakeWayAndSecretsCanBeReplaced) {
  OnFileSystem("tmpfs", "size=1m", [&] {
    Open(64 * kMiB);
    ASSERT_TRUE(Swap(1, "", "old"));
    WriteEach(Range(0, 100), 8);
    WriteFile(root / "filler", std::string(kMiB, 'x'));
    EXPECT_TRUE(Swap(1, "old", "new"));
    EXPECT_THAT(Write({200}, 300).error().message, HasSubstr("No space left"));
    Open(64 * kMiB);
    WriteEach({100}, 8);
    EXPECT_EQ(Read(Range(80, 21)), Range(80, 21));
    EXPECT_EQ(Secret(1), "new");
    EXPECT_EQ(store->stats().damaged_entries, 0);
  });
}

TEST_F(ProcessTest, ANewStoreOpensOnAFullDiskAndWorksOnceThereIsRoom) {
  OnFileSystem("tmpfs", "size=1m", [&] {
    WriteFile(root / "filler", std::string(kMiB, 'x'));
    Open(kMiB);
    EXPECT_FALSE(Write({1}, 2));
    EXPECT_FALSE(store->SwapSecret(NameOf(1).id, "", "lost", kNoDeadline));
    std::filesystem::remove(root / "filler");
    WriteEach({2}, 2);
    EXPECT_TRUE(Swap(1, "", "kept"));
    Open(kMiB);
    EXPECT_THAT(Read({1, 2}), ElementsAre(2));
    EXPECT_EQ(Secret(1), "kept");
  });
}

TEST_F(ProcessTest, WritesGoOnUnderALimitOnFileSize) {
  const auto write_past_limit = [&] {
    signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{kMiB / 2, kMiB / 2};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    Open(64 * kMiB);
    WriteEach(Range(0, 50), 10);
  };
  EXPECT_EQ(Wait(Fork(write_past_limit)), 0);
  Open(64 * kMiB);
  EXPECT_EQ(Read(Range(0, 50)), Range(38, 12));
}

TEST_F(ProcessTest, ItWorksWithoutDirectIoOrHoles) {
  OnFileSystem("ramfs", "", [&] {
    Open(kMiB);
    WriteEach({1, 2}, 90);
    ASSERT_TRUE(store->Remove(NameOf(1), kNoDeadline));
    EXPECT_FALSE(FolderHolds(MarkerOf(1)));
    EXPECT_THAT(Read({1, 2}), ElementsAre(2));
  });
}

}  // namespace
}  // namespace kvkeep::disk
