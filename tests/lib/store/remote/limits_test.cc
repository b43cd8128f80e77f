// Quotas and the TTL on a real server, whoever wrote the blocks.
#include <gmock/gmock.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "lib/store/remote/blocks.h"
#include "lib/store/remote/format.h"
#include "lib/store/remote/valkey_server.h"

namespace kvkeep::remote {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using ::testing::ElementsAre;

constexpr int64_t kTenBlocks = 10 * (8192 + kHeaderBytes);

class RemoteLimits : public ::testing::Test {
 protected:
  // Each time through a store of its own, as after a restart.
  std::string WriteWithQuota(const Blocks& blocks) const {
    return ErrorOf(Open(server.url())->Write(blocks.blocks, kTenBlocks, Patiently()));
  }

  static std::string Enforce(BlockStore& with, const std::map<OwnerTag, int64_t>& quota_bytes) {
    return RunToEnd([&] { return with.EnforceLimits(quota_bytes, Patiently()); });
  }

  int NumBlocksOf(uint8_t owner) const {
    return std::ranges::count(server.Call({"KEYS", OwnerPrefix({owner}) + "*"}), '\n');
  }

  ValkeyServer server;
  std::unique_ptr<BlockStore> store = Open(server.url());
};

TEST_F(RemoteLimits, AQuotaEvictsTheOwnersLeastRecentBlocksTailsFirst) {
  const Blocks others(20, 8192, 9, /*owner=*/2);
  const Blocks first(4, 8192, 1);
  const Blocks second(4, 8192, 2);
  const Blocks third(4, 8192, 3);
  ASSERT_TRUE(others.WriteTo(*store));
  ASSERT_EQ(ErrorOf(store->Write(first.blocks, kTenBlocks, Patiently())), "");
  ASSERT_EQ(WriteWithQuota(second), "");
  EXPECT_EQ(first.CountIn(*store), 4);
  ASSERT_EQ(WriteWithQuota(third), "");
  EXPECT_THAT(store->Peek(second.names, Patiently()).value(),
              ElementsAre(true, true, false, false));
  EXPECT_EQ(NumBlocksOf(1), 10);
  EXPECT_EQ(others.ReadFrom(*store), 20);

  const Blocks too_many(12, 8192, 4);
  ASSERT_EQ(WriteWithQuota(too_many), "");
  EXPECT_EQ(NumBlocksOf(1), 10);
  EXPECT_EQ(store->Peek(too_many.names, Patiently())->at(9), true);

  ASSERT_TRUE(store->EraseOwners({{1}, {2}}, Patiently()));
  EXPECT_EQ(server.Call({"DBSIZE"}), "0");
}

TEST_F(RemoteLimits, AQuotaCountsBytesAndHoldsForWritersThatRace) {
  std::vector<std::jthread> writers;
  for (int writer = 1; writer <= 4; ++writer) {
    writers.emplace_back([&, writer] {
      const auto own = Open(server.url());
      for (int series = 0; series < 30; ++series) {
        const Blocks blocks(3, size_t{4096} << series % 3,
                            series * (1 + writer % 2) * 3 + series % 3);
        EXPECT_EQ(ErrorOf(own->Write(blocks.blocks, kTenBlocks, Patiently())), "");
      }
    });
  }
  writers.clear();
  const int64_t bytes = std::stoll(
      server.Call({"EVAL",
                   "local sum = 0 for _, key in ipairs(redis.call('KEYS', '*:block:*')) do "
                   "sum = sum + redis.call('STRLEN', key) end return sum",
                   "0"}));
  EXPECT_THAT(bytes, testing::AllOf(testing::Gt(0), testing::Le(kTenBlocks)));
}

TEST_F(RemoteLimits, BlocksFromBeforeAQuotaOrALostIndexAreCountedAndGoFirst) {
  const Blocks recent(4, 8192, 2);
  ASSERT_TRUE(Blocks(600, 8192, 1).WriteTo(*store));
  ASSERT_TRUE(Blocks(20, 8192, 9, /*owner=*/2).WriteTo(*store));
  server.Call({"SET", QuotaKey({1}), "damaged"});
  ASSERT_EQ(WriteWithQuota(recent), "");
  ASSERT_EQ(Enforce(*store, {{{1}, kTenBlocks}, {{2}, 0}}), "");
  EXPECT_EQ(NumBlocksOf(1), 10);
  EXPECT_EQ(recent.ReadFrom(*store), 4);
  EXPECT_EQ(store->stats().evicted_blocks, 594);

  server.Call({"DEL", QuotaKey({1})});
  ASSERT_EQ(Enforce(*store, {{{1}, kTenBlocks / 2}, {{2}, 0}}), "");
  EXPECT_EQ(NumBlocksOf(1), 5);
  EXPECT_EQ(NumBlocksOf(2), 20);
}

TEST_F(RemoteLimits, ANewOrShorterTtlReachesOlderBlocksOfOurOwnersOnly) {
  for (const std::chrono::hours earlier_ttl : {0h, 2h}) {
    server.Call({"FLUSHALL"});
    Blocks ours(2);
    ours.blocks[0].used_at -= 40min;
    ours.blocks[1].used_at -= 90min;
    Blocks theirs(1, 8192, 1, /*owner=*/2);
    theirs.blocks[0].used_at -= 90min;
    const auto earlier = Open(server.url(), {.ttl = earlier_ttl});
    ASSERT_TRUE(ours.WriteTo(*earlier) && theirs.WriteTo(*earlier));

    const auto later = Open(server.url(), {.ttl = 1h});
    ASSERT_EQ(Enforce(*later, {{{1}, 0}}), "");
    EXPECT_THAT(store->Peek(ours.names, Patiently()).value(), ElementsAre(true, false));
    EXPECT_THAT(std::stoi(server.Call({"TTL", BlockKey(ours.names[0])})),
                testing::AllOf(testing::Gt(5 * 60), testing::Le(20 * 60)));
    EXPECT_EQ(theirs.ReadFrom(*store), 1);
  }
}

TEST_F(RemoteLimits, ASweepDoesNotCountAsAUseAndLaterReadsDo) {
  server.Call({"CONFIG", "SET", "maxmemory-policy", "volatile-lfu", "lfu-log-factor", "0",
               "lfu-decay-time", "0"});
  const Blocks blocks(1);
  store = Open(server.url(), {.ttl = 1h});
  ASSERT_TRUE(blocks.WriteTo(*store));
  const auto uses = [&] { return server.Call({"OBJECT", "FREQ", BlockKey(blocks.names[0])}); };
  const std::string before = uses();
  ASSERT_EQ(Enforce(*store, {{{1}, kTenBlocks}}), "");
  EXPECT_EQ(uses(), before);
  EXPECT_EQ(blocks.ReadFrom(*store), 1);
  EXPECT_NE(uses(), before);
}

}  // namespace
}  // namespace kvkeep::remote
