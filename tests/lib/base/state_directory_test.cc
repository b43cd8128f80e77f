// The cache key and the record of erasures leave the home folder, and nothing is lost on the way.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "lib/base/files.h"
#include "lib/base/home.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::IsEmpty;
using Contents = std::map<std::string, std::string>;

// Without links, the lock, and the drafts that a crash leaves, which end in six random characters.
Contents ContentsOf(const fs::path& folder) {
  Contents contents;
  std::error_code absent;
  for (const auto& file : fs::recursive_directory_iterator(folder, absent)) {
    if (file.is_symlink() || file.path().filename() == ".lock") continue;
    if (!file.is_regular_file() || file.path().extension().native().size() == 7) continue;
    contents[file.path().lexically_relative(folder)] = ReadSmallFile(file, 100).value();
  }
  return contents;
}

void Fill(const fs::path& folder, const Contents& contents) {
  for (const auto& [name, content] : contents) {
    fs::create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << content;
  }
}

pid_t StartMoving() {
  const pid_t child = fork();
  if (child == 0) _exit(OpenStateDirectory() ? 0 : 1);
  return child;
}

class StateDirectory : public testing::Test {
 protected:
  StateDirectory() {
    for (const char* name : {"KVKEEP_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "HOME"}) {
      if (const char* value = std::getenv(name)) usual_[name] = value;
      usual_.try_emplace(name);
      unsetenv(name);
    }
    Set("HOME", root.path());
    Fill(home, stored);
  }

  ~StateDirectory() override {
    for (const auto& [name, value] : usual_) {
      unsetenv(name.c_str());
      if (value) Set(name.c_str(), *value);
    }
  }

  static void Set(const char* name, const fs::path& value) {
    setenv(name, value.c_str(), /*overwrite=*/1);
  }

  const TempDir root;
  const fs::path home = root.path() / ".cache/kvkeep";
  const fs::path state = root.path() / ".local/state/kvkeep";
  const Contents stored = {{"cache.key", "key"},
                           {"erasures/aa", "first"},
                           {"erasures/bb", "second"},
                           {"erasures/garbage-v1/cc", "tags"}};

 private:
  std::map<std::string, std::optional<std::string>> usual_;
};

TEST_F(StateDirectory, TakesWhatCannotBeMadeAgainAndNothingElse) {
  Fill(home, {{"models/one", "weights"}});
  Set("XDG_STATE_HOME", "relative, and so ignored");
  std::vector<std::string> notices;
  for (int run = 0; run < 2; ++run) {
    EXPECT_EQ(OpenStateDirectory([&](std::string_view said) { notices.emplace_back(said); }),
              state);
  }
  EXPECT_THAT(notices, testing::ElementsAre(HasSubstr("erasures"), HasSubstr("cache.key")));
  for (const char* name : {"cache.key", "erasures"}) {
    EXPECT_TRUE(fs::equivalent(home / name, state / name));
  }
  EXPECT_EQ(ContentsOf(state), stored);
  EXPECT_EQ(ContentsOf(home), (Contents{{"models/one", "weights"}}));
  EXPECT_EQ(fs::status(state).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(state / "cache.key").permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(StateDirectory, MayBeOnAnotherFileSystem) {
  std::string other = "/dev/shm/kvkeep-XXXXXX";
  if (mkdtemp(other.data()) == nullptr) GTEST_SKIP() << "there is no /dev/shm";
  Set("XDG_STATE_HOME", other);
  EXPECT_EQ(OpenStateDirectory(), other + "/kvkeep");
  EXPECT_EQ(ContentsOf(other + "/kvkeep"), stored);
  EXPECT_THAT(ContentsOf(home), IsEmpty());
  fs::remove_all(other);
}

TEST_F(StateDirectory, IsTheHomeFolderWhereThatWasChosenOrIsTheSameOrTheOnlyOne) {
  Set("XDG_STATE_HOME", root.path() / ".cache");
  EXPECT_EQ(OpenStateDirectory(), home);
  unsetenv("XDG_STATE_HOME");
  Set("KVKEEP_HOME", home);
  EXPECT_EQ(OpenStateDirectory(), home / "");
  for (const char* name : {"KVKEEP_HOME", "XDG_STATE_HOME", "HOME"}) unsetenv(name);
  Set("XDG_CACHE_HOME", root.path() / ".cache");
  EXPECT_EQ(OpenStateDirectory(), home);
  EXPECT_EQ(ContentsOf(home), stored);
}

TEST_F(StateDirectory, ThatWasChosenWinsOverAChosenHome) {
  Set("KVKEEP_HOME", home);
  Set("XDG_STATE_HOME", state.parent_path());
  EXPECT_EQ(OpenStateDirectory(), state);
  EXPECT_EQ(ContentsOf(state), stored);
  Set("KVKEEP_HOME", root.path() / "new");
  EXPECT_EQ(OpenStateDirectory().map(DefaultCacheKeyFile), state / "cache.key");
}

TEST_F(StateDirectory, IsAChosenCacheFolderThatHasAKeyAndOutlastsThatToo) {
  Set("XDG_CACHE_HOME", home.parent_path());
  EXPECT_EQ(OpenStateDirectory(), home);
  EXPECT_EQ(ContentsOf(home), stored);
  fs::remove_all(home);
  EXPECT_EQ(OpenStateDirectory(), state);
  EXPECT_EQ(ContentsOf(state), stored);
}

TEST_F(StateDirectory, ThatWasDeletedIsNotMadeOfTheLinksToIt) {
  ASSERT_TRUE(OpenStateDirectory());
  fs::remove_all(state);
  EXPECT_EQ(OpenStateDirectory().map(DefaultCacheKeyFile), state / "cache.key");
  EXPECT_FALSE(fs::exists(state));
}

TEST_F(StateDirectory, OverwritesNothingThatItHasAndKeepsWhatDiffers) {
  Fill(state,
       {{"cache.key", "another key"}, {"erasures/aa", "another"}, {"erasures/bb", "second"}});
  ASSERT_TRUE(OpenStateDirectory());
  EXPECT_THAT(ContentsOf(state),
              testing::ElementsAre(testing::Pair("cache.key", "another key"),
                                   testing::Pair("erasures/aa", "another"),
                                   testing::Pair(testing::StartsWith("erasures/aa-"), "first"),
                                   testing::Pair("erasures/bb", "second"),
                                   testing::Pair("erasures/garbage-v1/cc", "tags")));
  EXPECT_EQ(ContentsOf(home), (Contents{{"cache.key", "key"}}));
  EXPECT_EQ(DefaultCacheKeyFile(state), home / "cache.key");
}

TEST_F(StateDirectory, LeavesWhatALinkPointsToWhereItIs) {
  const fs::path kept = root.path() / "kept";
  fs::rename(home, kept);
  fs::create_directories(home);
  fs::create_symlink("../../kept/cache.key", home / "cache.key");
  fs::create_symlink(kept / "erasures", home / "erasures");
  for (int run = 0; run < 2; ++run) ASSERT_TRUE(OpenStateDirectory());
  fs::remove_all(root.path() / ".cache");
  EXPECT_EQ(ContentsOf(kept), stored);
  for (const char* name : {"cache.key", "erasures"}) {
    EXPECT_EQ(fs::canonical(state / name), fs::canonical(kept / name));
  }
}

TEST_F(StateDirectory, ThatCannotBeMadeLeavesItsPlaceToTheHomeFolder) {
  Fill(root.path(), {{".local", "a file"}});
  EXPECT_EQ(OpenStateDirectory(), home);
  EXPECT_EQ(ContentsOf(home), stored);
}

TEST_F(StateDirectory, AMoveThatFailsIsAnErrorAndLosesNothing) {
  Fill(state, {{"erasures", "a file"}});
  EXPECT_THAT(OpenStateDirectory().error().message, HasSubstr("XDG_STATE_HOME"));
  EXPECT_EQ(ContentsOf(home), stored);
}

TEST_F(StateDirectory, IsWholeAfterProcessesMoveItAtOnceAndOneIsKilledMidway) {
  for (int round = 0; round < 12; ++round) {
    fs::remove_all(state);
    fs::remove_all(home);
    Fill(home, stored);
    const pid_t killed = StartMoving();
    std::this_thread::sleep_for(std::chrono::microseconds(100 << round / 2));
    std::vector<pid_t> others = {StartMoving()};
    kill(killed, SIGKILL);
    others.push_back(StartMoving());
    waitpid(killed, nullptr, 0);
    for (const pid_t other : others) {
      int status = -1;
      waitpid(other, &status, 0);
      EXPECT_EQ(status, 0);
    }
    ASSERT_EQ(ContentsOf(state), stored);
    ASSERT_THAT(ContentsOf(home), IsEmpty());
  }
}

}  // namespace
}  // namespace kvkeep
