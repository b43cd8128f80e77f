// An erasure that a real server has made durable is not undone by its files or its replicas.
#include <gmock/gmock.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <string>
#include <vector>

#include "lib/store/remote/blocks.h"
#include "lib/store/remote/format.h"
#include "lib/store/remote/valkey_server.h"

namespace kvkeep::remote {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using ::testing::HasSubstr;

class Durability : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(erased.WriteTo(*store) && kept.WriteTo(*store));
    ASSERT_EQ(store->SwapSecret({1}, "", "old", Patiently()), true);
  }

  void Erase() {
    ASSERT_EQ(store->SwapSecret({1}, "old", "new", Patiently()), true);
    ASSERT_TRUE(store->EraseOwners({{1}}, Patiently()));
  }

  std::string Persist() {
    return RunToEnd([&] { return store->PersistErasures(Patiently()); });
  }

  void ExpectErasedIn(const ValkeyServer& node) const {
    const auto other = Open(node.url());
    EXPECT_EQ(other->GetSecret({1}, Patiently()), "new");
    EXPECT_EQ(erased.CountIn(*other), 0);
    EXPECT_EQ(kept.ReadFrom(*other), 2);
  }

  void Replicate(const ValkeyServer& replica) const {
    replica.Call({"REPLICAOF", "127.0.0.1", std::to_string(server.port())});
    ASSERT_TRUE(Eventually([&] {
      return replica.Call({"INFO", "replication"}).find("link_status:up") != std::string::npos;
    }));
  }

  const std::vector<std::string> quick = {"--hz", "100", "--repl-diskless-sync-delay", "0"};
  ValkeyServer server{quick};
  std::unique_ptr<BlockStore> store = Open(server.url());
  const Blocks erased{2};
  const Blocks kept{2, 8192, 1, /*owner=*/2};
};

TEST_F(Durability, AServerWithNoFileIsNotMadeToWriteOne) {
  Erase();
  EXPECT_EQ(store->PersistErasures(Patiently()), true);
  server.Restart();
  EXPECT_EQ(server.Call({"DBSIZE"}), "0");
}

TEST_F(Durability, ASnapshotFromAnEarlierRunIsReplaced) {
  server.Call({"SAVE"});
  server.Restart();
  Erase();
  ASSERT_EQ(Persist(), "");
  server.Restart();
  ExpectErasedIn(server);
}

TEST_F(Durability, ASnapshotThatBeganBeforeTheErasureDoesNotCount) {
  server.Call({"CONFIG", "SET", "rdb-key-save-delay", "40000"});
  server.Call({"BGSAVE"});
  Erase();
  ASSERT_EQ(Persist(), "");
  server.Restart();
  ExpectErasedIn(server);
}

TEST_F(Durability, AnAppendOnlyFileIsWrittenAnewWithoutTheOldSecret) {
  server.Call({"CONFIG", "SET", "appendonly", "yes"});
  Erase();
  const int64_t rewrites = server.Stat("aof_rewrites:");
  ASSERT_EQ(Persist(), "");
  EXPECT_GT(server.Stat("aof_rewrites:"), rewrites);
  EXPECT_EQ(server.Stat("aof_rewrite_in_progress:"), 0);
}

TEST_F(Durability, ARoundThatWroteAFileIsFollowedByAPause) {
  server.Call({"SAVE"});
  const auto start = std::chrono::steady_clock::now();
  for (int round = 0; round < 2; ++round) ASSERT_EQ(Persist(), "");
  EXPECT_GE(std::chrono::steady_clock::now() - start, 1s);  // A slow machine cannot fail this.
  EXPECT_EQ(server.Stat("rdb_saves:"), 3);
}

TEST_F(Durability, ASnapshotThatFailsOrIsForbiddenIsAnErrorUntilThereIsOne) {
  server.Call({"SAVE"});
  Erase();
  server.Call({"ACL", "SETUSER", "default", "-bgsave"});
  EXPECT_THAT(Persist(), HasSubstr("bgsave"));
  server.Call({"ACL", "SETUSER", "default", "+bgsave"});

  // Nothing can take the place of a folder.
  const std::string setting = server.Call({"CONFIG", "GET", "dir"});
  const std::filesystem::path file = setting.substr(4, setting.size() - 5) + "/dump.rdb";
  std::filesystem::remove(file);
  std::filesystem::create_directory(file);
  EXPECT_THAT(Persist(), HasSubstr("BGSAVE failed"));
  std::filesystem::remove(file);
  ASSERT_EQ(Persist(), "");
  server.Restart();
  ExpectErasedIn(server);
}

TEST_F(Durability, WaitsForAReplicaAndForItsSnapshot) {
  ValkeyServer replica(quick);
  ASSERT_NO_FATAL_FAILURE(Replicate(replica));
  replica.Signal(SIGSTOP);
  Erase();
  EXPECT_THAT(ErrorOf(store->PersistErasures(std::chrono::steady_clock::now() + 100ms)),
              HasSubstr("deadline"));
  replica.Signal(SIGCONT);
  ASSERT_EQ(Persist(), "");
  server.Kill();
  replica.Restart();  // As a primary, from its file.
  ExpectErasedIn(replica);
}

TEST_F(Durability, AReplicaThatHasLostItsPrimaryVouchesForNoSecret) {
  const ValkeyServer replica(quick);
  ASSERT_NO_FATAL_FAILURE(Replicate(replica));
  const auto reader = Open(replica.url());
  const auto secret_after_upkeep = [&] {
    return reader->Expire().and_then([&] { return reader->GetSecret({1}, Patiently()); });
  };
  EXPECT_EQ(secret_after_upkeep(), "old");
  server.Kill();
  EXPECT_TRUE(Eventually([&] { return !secret_after_upkeep(); }));
  replica.Call({"REPLICAOF", "NO", "ONE"});
  EXPECT_EQ(reader->GetSecret({1}, Patiently()), "old");
}

}  // namespace
}  // namespace kvkeep::remote
