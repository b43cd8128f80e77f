#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "lib/store/remote/blocks.h"
#include "lib/store/remote/format.h"
#include "lib/store/remote/valkey_server.h"

namespace kvkeep::remote {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

class RemoteStoreTest : public ::testing::Test {
 protected:
  ValkeyServer server;
  std::unique_ptr<BlockStore> store = Open(server.url());
};

TEST_F(RemoteStoreTest, BlocksOfEverySizeComeBackThroughAnotherStore) {
  for (const int bytes : {8192, 368640, 5 << 20}) {
    const Blocks blocks(3, bytes, /*series=*/bytes);
    EXPECT_EQ(blocks.CountIn(*store), 0);
    EXPECT_EQ(blocks.ReadFrom(*store), 0);
    ASSERT_EQ(ErrorOf(blocks.WriteTo(*store)), "");
    EXPECT_EQ(blocks.ReadFrom(*Open("valkey://localhost:" + std::to_string(server.port()))), 3);
  }
}

TEST_F(RemoteStoreTest, TheStoredFormatIsAsDocumented) {
  const std::string key = "kvkeep:1:block:01" + std::string(30, '0') + ":02" + std::string(62, '0');
  const std::string payload(4096, 'p');
  StoredBlock block{{{1}, {2}}, WallTime(0x0102ms), {}, std::as_bytes(std::span(payload))};
  block.seal.fill('s');
  ASSERT_TRUE(store->Write({&block, 1}, 0, Patiently()));
  EXPECT_EQ(server.Call({"GET", key}),
            std::string("KVK\1\0\x10\0\0\2\1\0\0\0\0\0\0", 16) + std::string(48, 's') + payload);
}

TEST_F(RemoteStoreTest, ContainsAnswersThousandsOfNamesInOrderWithOneCommandEach) {
  const Blocks blocks(5000, 0);
  ASSERT_TRUE(store->Write(std::span(blocks.blocks).subspan(1, 1000), 0, Patiently()));
  ASSERT_TRUE(store->Remove(blocks.names[7], Patiently()));
  server.Call({"CONFIG", "RESETSTAT"});
  const std::vector<bool> present = store->Contains(blocks.names, Patiently()).value();
  EXPECT_EQ(server.Stat("total_commands_processed:"), 5000 + 1);  // And the reset.
  for (size_t i = 0; i < present.size(); ++i) ASSERT_EQ(present[i], i >= 1 && i <= 1000 && i != 7);
}

TEST_F(RemoteStoreTest, PeekingTouchesNothing) {
  const Blocks blocks(3);
  ASSERT_TRUE(store->Write(std::span(blocks.blocks).first(2), 0, Patiently()));
  server.Call({"CONFIG", "RESETSTAT"});
  EXPECT_THAT(store->Peek(blocks.names, Patiently()).value(), ElementsAre(true, true, false));
  EXPECT_EQ(server.Stat("total_commands_processed:"), 3 + 1);
  EXPECT_EQ(server.Stat("cmdstat_exists:calls="), 3);
}

TEST_F(RemoteStoreTest, APayloadThatTheServerHasIsNotSentAgain) {
  const Blocks some(2);
  const Blocks all(5);
  ASSERT_TRUE(some.WriteTo(*Open(server.url())));
  ASSERT_TRUE(all.WriteTo(*store));
  ASSERT_TRUE(all.WriteTo(*store));
  EXPECT_EQ(server.Stat("cmdstat_set:calls="), 5);
  EXPECT_EQ(store->stats().written_bytes, 3 * 8192);
}

TEST_F(RemoteStoreTest, RetentionCountsFromWhenABlockWasUsed) {
  Blocks blocks(2);
  blocks.blocks[0].used_at -= 40min;
  blocks.blocks[1].used_at -= 61min;
  ASSERT_TRUE(blocks.WriteTo(*Open(server.url(), {.ttl = 1h})));
  EXPECT_EQ(blocks.ReadFrom(*store), 1);
  const int seconds_left = std::stoi(server.Call({"TTL", BlockKey(blocks.names[0])}));
  EXPECT_THAT(seconds_left, AllOf(testing::Gt(5 * 60), testing::Le(20 * 60)));

  EXPECT_EQ(blocks.ReadFrom(*Open(server.url(), {.ttl = 30min})), 0);
  EXPECT_EQ(blocks.CountIn(*store), 0);
}

TEST_F(RemoteStoreTest, DamagedValuesAreCountedDroppedAndWrittenAgain) {
  const Blocks blocks(6);
  ASSERT_TRUE(blocks.WriteTo(*store));
  server.Call({"SET", BlockKey(blocks.names[0]), ""});
  server.Call({"APPEND", BlockKey(blocks.names[1]), "x"});
  server.Call({"SETRANGE", BlockKey(blocks.names[2]), "3", "\2"});
  server.Call({"DEL", BlockKey(blocks.names[3])});
  server.Call({"LPUSH", BlockKey(blocks.names[3]), "x"});
  EXPECT_EQ(blocks.ReadFrom(*store), 2);
  EXPECT_EQ(store->stats().damaged_entries, 4);

  server.Call({"SETRANGE", BlockKey(blocks.names[5]), std::to_string(66 << 20), "x"});
  std::ignore = blocks.ReadFrom(*store);
  EXPECT_EQ(store->stats().damaged_entries, 5);
  ASSERT_TRUE(blocks.WriteTo(*store));
  EXPECT_EQ(blocks.ReadFrom(*store), 6);
}

TEST_F(RemoteStoreTest, TheReadCallbackMayCallTheStore) {
  const Blocks blocks(3);
  ASSERT_TRUE(blocks.WriteTo(*store));
  ASSERT_TRUE(store->Read(blocks.names, Patiently(), [&](size_t, const StoredBlock& block) {
    EXPECT_TRUE(store->Remove(block.name, Patiently()));
  }));
  EXPECT_EQ(blocks.CountIn(*store), 0);
}

TEST_F(RemoteStoreTest, ErasureTakesOneOwnersBlocksAndNothingElse) {
  const Blocks erased(3000, 0, 0, /*owner=*/1);
  const Blocks kept(10, 0, 1, /*owner=*/2);
  ASSERT_TRUE(erased.WriteTo(*store) && kept.WriteTo(*store));
  server.Call({"SET", "shop:" + BlockKey(erased.names[0]), "theirs"});
  ASSERT_EQ(ErrorOf(store->EraseOwners({{1}}, Patiently())), "");
  EXPECT_EQ(erased.CountIn(*store), 0);
  EXPECT_EQ(kept.ReadFrom(*store), 10);
  EXPECT_EQ(server.Call({"DBSIZE"}), "11");
}

TEST_F(RemoteStoreTest, ASecretChangesOnlyFromTheExpectedValue) {
  const std::string binary("a\0\r\n", 4);
  EXPECT_EQ(store->GetSecret({1}, Patiently()), "");
  EXPECT_EQ(store->SwapSecret({1}, "x", "y", Patiently()), false);
  EXPECT_EQ(store->SwapSecret({1}, "", binary, Patiently()), true);
  EXPECT_EQ(store->SwapSecret({1}, "", binary, Patiently()), false);
  EXPECT_EQ(store->GetSecret({1}, Patiently()), binary);
  EXPECT_EQ(server.Call({"TTL", SecretKey({1})}), "-1");

  server.Call({"LPUSH", SecretKey({2}), "x"});
  server.Call({"SET", SecretKey({3}), std::string(kMaxSecretRecordBytes + 1, 'x')});
  for (const Digest& damaged : {Digest{2}, Digest{3}}) {
    EXPECT_EQ(store->SwapSecret(damaged, "", "new", Patiently()), true);
    EXPECT_EQ(store->GetSecret(damaged, Patiently()), "new");
  }
  EXPECT_EQ(store->stats().damaged_entries, 2);
}

TEST_F(RemoteStoreTest, RacingSwapsLoseNoUpdate) {
  std::vector<std::jthread> threads;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    threads.emplace_back([&, letter] {
      for (int wins = 0; wins < 30;) {
        const std::string now = store->GetSecret({1}, Patiently()).value();
        wins += store->SwapSecret({1}, now, now + letter, Patiently()).value();
      }
    });
  }
  threads.clear();
  EXPECT_EQ(store->GetSecret({1}, Patiently())->size(), 120);
}

TEST_F(RemoteStoreTest, OtherFingerprintsAreKnownOnceTheyHaveWritten) {
  const auto ours = Open(server.url(), {.numerics_id = "ours"});
  const auto theirs = Open(server.url(), {.numerics_id = "theirs"});
  ASSERT_TRUE(Blocks(1).WriteTo(*ours));
  EXPECT_THAT(ours->OtherNumericsIds(Patiently()).value(), IsEmpty());
  ASSERT_TRUE(Blocks(2).WriteTo(*theirs));
  EXPECT_THAT(ours->OtherNumericsIds(Patiently()).value(), ElementsAre("theirs"));
}

TEST_F(RemoteStoreTest, DatabasesAreSeparateAndABadOneFallsBackToNone) {
  const Blocks blocks(2);
  ASSERT_TRUE(blocks.WriteTo(*Open(server.url() + "/3")));
  EXPECT_EQ(blocks.ReadFrom(*Open(server.url() + "/3")), 2);
  EXPECT_THAT(ErrorOf(blocks.WriteTo(*Open(server.url() + "/99"))), HasSubstr("database 99"));
  EXPECT_EQ(blocks.ReadFrom(*store), 0);
}

TEST_F(RemoteStoreTest, LogsInWithOrWithoutAUser) {
  const Blocks blocks(2);
  const auto error_as = [&](const std::string& login) {
    return ErrorOf(blocks.WriteTo(*Open(server.url(login))));
  };
  EXPECT_THAT(error_as(":hunter2@"), HasSubstr("the server has none"));
  server.Call({"ACL", "SETUSER", "alice", "on", ">p@ss/%", "~kvkeep:*", "+@all"});
  server.Call({"CONFIG", "SET", "requirepass", "sesame"});
  EXPECT_THAT(error_as(""), HasSubstr("needs a password"));
  for (const auto* login : {":hunter2@", "alice:hunter2@"}) {
    EXPECT_THAT(error_as(login), AllOf(HasSubstr("wrong password"), Not(HasSubstr("hunter2"))));
  }
  EXPECT_EQ(error_as(":sesame@"), "");
  EXPECT_EQ(blocks.ReadFrom(*Open(server.url("alice:p%40ss%2F%25@"))), 2);
}

TEST_F(RemoteStoreTest, TheDocumentedPermissionsSuffice) {
  std::ifstream page(KVKEEP_REMOTE_FORMAT_PAGE);
  std::string line;
  while (std::getline(page, line) && !line.starts_with("user kvkeep")) {
  }
  std::istringstream rules(line.substr(std::strlen("user ")));
  std::vector<std::string> command = {"ACL", "SETUSER"};
  for (std::string word; rules >> word;) command.push_back(word);
  ASSERT_EQ(server.Call(command), "OK");
  server.Call({"SAVE"});
  server.Call({"CONFIG", "SET", "appendonly", "yes", "hz", "100"});

  const std::string url = server.url("kvkeep:PASSWORD@") + "/1";
  store = Open(url, {.numerics_id = "ours"});
  const Blocks blocks(2);
  EXPECT_TRUE(store->Write(Blocks(2, 8192, 1).blocks, 20000, Patiently()));
  EXPECT_TRUE(store->Write(blocks.blocks, 20000, Patiently()));
  EXPECT_EQ(blocks.CountIn(*store), 2);
  EXPECT_EQ(blocks.ReadFrom(*store), 2);
  EXPECT_EQ(store->SwapSecret({1}, "", "x", Patiently()), true);
  EXPECT_TRUE(store->OtherNumericsIds(Patiently()));
  EXPECT_TRUE(store->ListSecrets(Patiently()));
  EXPECT_EQ(Open(url, {.ttl = 1h})->EnforceLimits({{{1}, 10000}}, Patiently()), true);
  EXPECT_TRUE(store->EraseOwners({{1}}, Patiently()));
  EXPECT_EQ(RunToEnd([&] { return store->PersistErasures(Patiently()); }), "");
  EXPECT_EQ(server.Call({"ACL", "LOG"}), "");
}

TEST_F(RemoteStoreTest, TheFirstCallAfterARestartSucceeds) {
  const Blocks blocks(2);
  ASSERT_TRUE(blocks.WriteTo(*store));
  server.Restart();
  EXPECT_EQ(blocks.CountIn(*store), 0);
  server.Kill();
  EXPECT_THAT(ErrorOf(blocks.CountIn(*store)), HasSubstr("refused"));
  const auto opened_while_down = Open(server.url());
  server.Restart();
  ASSERT_TRUE(blocks.WriteTo(*opened_while_down));
  EXPECT_EQ(blocks.ReadFrom(*store), 2);
}

TEST_F(RemoteStoreTest, AFullServerRefusesWritesButStillReadsAndErases) {
  const Blocks early(2);
  ASSERT_TRUE(early.WriteTo(*store));
  ASSERT_EQ(store->SwapSecret({1}, "", "old", Patiently()), true);
  server.Call({"CONFIG", "SET", "maxmemory", "1"});
  EXPECT_THAT(ErrorOf(Blocks(3).WriteTo(*store)), HasSubstr("out of memory"));
  EXPECT_EQ(early.ReadFrom(*store), 2);
  EXPECT_EQ(store->SwapSecret({1}, "old", "new", Patiently()), true);
  EXPECT_TRUE(store->EraseOwners({{1}}, Patiently()));
}

TEST_F(RemoteStoreTest, TheVolatilePolicyEvictsBlocksAndKeepsSecrets) {
  server.Call({"CONFIG", "SET", "maxmemory", "6mb", "maxmemory-policy", "volatile-lru"});
  ASSERT_EQ(store->SwapSecret({1}, "", "kept", Patiently()), true);
  for (int series = 0; series < 20; ++series) {
    ASSERT_EQ(ErrorOf(Blocks(8, 65536, series).WriteTo(*store)), "");
  }
  EXPECT_GT(server.Stat("evicted_keys:"), 0);
  EXPECT_EQ(store->GetSecret({1}, Patiently()), "kept");
}

}  // namespace
}  // namespace kvkeep::remote
