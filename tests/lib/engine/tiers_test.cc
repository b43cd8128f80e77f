// Blocks leave the pool and come back, through tiers that work.
#include <gmock/gmock.h>

#include <chrono>

#include "support/every_tier.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

using std::chrono_literals::operator""s;
using testing::HasSubstr;

using Tier = TierTest;
INSTANTIATE_TEST_SUITE_P(Each, Tier, kEveryTier);
using Store = TierTest;
INSTANTIATE_TEST_SUITE_P(Each, Store, kEveryStore);

TEST_P(Tier, HoldsWhatThePoolCannot) {
  Start(1024);
  for (int document = 0; document < 10; ++document) {
    EXPECT_EQ(fake->Ask(Prompt(document, 1000)).cached_tokens, 0);
  }
  for (int document = 0; document < 10; ++document) {
    EXPECT_EQ(fake->Ask(Prompt(document, 1000)).cached_tokens, 992);
  }
  EXPECT_GE(tier().hit_blocks, 10 * 60);
  EXPECT_EQ(tier().missed_blocks + tier().errors, 0);
}

TEST_P(Tier, ContinuesAPrefixThatThePoolBegins) {
  Start(4096);
  fake->Ask(Prompt(1, 4001));
  fake->Ask(Prompt(2, 3080));  // Leaves the first 63 blocks in the pool.
  EXPECT_EQ(fake->Ask(Prompt(1, 4001)).cached_tokens, 4000);
  EXPECT_EQ(tier().hit_blocks, 250 - 63);
}

TEST_P(Tier, APreemptedRequestResumesWithoutAPrefill) {
  Start(2048);
  std::vector<std::shared_ptr<Reply>> replies(4);
  for (int user = 0; user < 4; ++user) replies[user] = fake->Submit(Prompt(user, 600 + user), 600);
  fake->RunAll();
  for (int user = 0; user < 4; ++user) {
    EXPECT_EQ(replies[user]->tokens, fake->executor().Expected(Prompt(user, 600 + user), 600));
  }
  EXPECT_GT(fake->stats().preemptions, 0);
  EXPECT_GT(tier().hit_blocks, 0);
  EXPECT_EQ(fake->stats().computed_tokens, 4 * (600 + 599) + 6);
}

TEST_P(Tier, ACrowdLoadsItsPrefixOnce) {
  Start(4096);
  fake->Ask(Prompt(0, 1024));
  fake->Ask(Prompt(100, 4090));
  std::vector<std::shared_ptr<Reply>> replies(8);
  for (int user = 0; user < 8; ++user) {
    replies[user] = fake->Submit(Join(Prompt(0, 1024), Prompt(user + 1, 10)), 2);
  }
  fake->RunAll();
  for (const auto& reply : replies) EXPECT_EQ(reply->outcome->cached_tokens, 1024);
  EXPECT_EQ(tier().hit_blocks, 64);
}

TEST_P(Tier, AWindowLoadsOnlyWhatItSees) {
  Start(1024, FakeExecutor(FakeLayout({{}, {AttentionSpan::Kind::kSliding, 32}})));
  for (int document = 0; document < 3; ++document) fake->Ask(Prompt(document, 1000));
  EXPECT_EQ(fake->Ask(Prompt(0, 801)).cached_tokens, 800);
  EXPECT_EQ(tier().hit_blocks, 50 + 2);
}

TEST_P(Tier, TenantsShareNothing) {
  Start(512);
  const auto cached = [&](const char* tenant, const char* salt) {
    return fake
        ->Ask({.prompt = Prompt(1, 500), .max_tokens = 1, .tenant = tenant, .cache_salt = salt})
        .cached_tokens;
  };
  EXPECT_EQ(cached("a", "bc"), 0);
  EXPECT_EQ(cached("b", "bc"), 0);
  EXPECT_EQ(cached("ab", "c"), 0);
  if (GetParam() != "ram") Start(512);
  EXPECT_EQ(cached("c", "bc"), 0);
  EXPECT_EQ(cached("a", "bc"), 496);
  EXPECT_EQ(tier().hit_blocks, 31);
}

TEST(Ram, AddsItsCapacityToThePools) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(1040), .tiers = {.ram_bytes = BytesFor(2080)}});
  for (int round = 0; round < 3; ++round) {
    for (int document = 0; document < 3; ++document) {
      EXPECT_EQ(fake.Ask(Prompt(document, 1025)).cached_tokens, round == 0 ? 0 : 1024);
      EXPECT_LE(fake.tier("ram").stored_bytes, BytesFor(2080));
    }
  }
  EXPECT_EQ(fake.tier("ram").evicted_blocks, 0);
  fake.Ask(Prompt(3, 1025));
  EXPECT_GT(fake.tier("ram").evicted_blocks, 0);
}

TEST_P(Store, OutlivesARestartAndAnotherModel) {
  Start().Ask(Prompt(1, 1000));
  EXPECT_EQ(Start(2048, FakeExecutor(FakeLayout(), "other")).Ask(Prompt(1, 1000)).cached_tokens, 0);
  EXPECT_EQ(Start().Ask(Prompt(1, 1000)).cached_tokens, 992);
}

TEST_P(Store, GetsEachBlockOnceAndWithoutWaitingForEviction) {
  Start().Ask(Prompt(1, 1000));
  EXPECT_EQ(storage->blocks.size(), 62);
  fake->Ask(Prompt(1, 1000));
  Start().Ask(Prompt(1, 1000));
  EXPECT_EQ(storage->blocks_offered, 62);
}

TEST_P(Store, GetsWhatIsStillQueuedAtShutdown) {
  Start().io().write_delay = 1000s;
  fake->Ask(Prompt(1, 1000));
  EXPECT_TRUE(storage->blocks.empty());
  EXPECT_EQ(tier().pending_blocks, 62);
  EXPECT_EQ(Start().Ask(Prompt(1, 1000)).cached_tokens, 992);
}

TEST_P(Store, ABlockThatWaitsToBeWrittenIsAHit) {
  Start(1024).io().write_delay = 1000s;
  fake->Ask(Prompt(1, 1000));
  fake->Ask(Prompt(2, 1020));
  EXPECT_EQ(fake->Ask(Prompt(1, 1000)).cached_tokens, 992);
  EXPECT_EQ(storage->blocks_read, 0);
}

TEST_P(Store, GetsBackBlocksThatItLostWhileThePoolKeptThem) {
  Start().Ask(Prompt(1, 1000));
  *storage = {};
  fake->Ask(Prompt(1, 1000));
  EXPECT_EQ(Start().Ask(Prompt(1, 1000)).cached_tokens, 992);
}

TEST_P(Store, OtherArithmeticMissesUnlessItIsAdopted) {
  Start().Ask(Prompt(1, 1000));
  FakeExecutor upgraded;
  upgraded.mutable_info().numerics_id = "new";
  EXPECT_EQ(Start(2048, upgraded).Ask(Prompt(1, 1000)).cached_tokens, 0);
  EXPECT_THAT(fake->notices(), HasSubstr("another numerics fingerprint (fake)"));

  Start().Ask(Prompt(2, 1000));
  Start({.kv_cache_bytes = BytesFor(2048), .numerics_id = "fake"}, upgraded);
  EXPECT_EQ(fake->Ask(Prompt(2, 1000)).cached_tokens, 992);
}

TEST(Disk, KeepsToItsWriteRate) {
  const auto disk = std::make_shared<FakeStorage>();
  FakeEngine fake(
      {.kv_cache_bytes = BytesFor(2048), .tiers = {.disk_write_bytes_per_second = BytesFor(160)}},
      {.disk = disk});
  fake.token_time = {};
  fake.Ask(Prompt(1, 1000));
  fake.RunFor(2s);
  EXPECT_NEAR(disk->blocks.size(), 30, 1);
  fake.RunFor(4s);
  EXPECT_EQ(disk->blocks.size(), 62);
}

TEST(Disk, IgnoresItsWriteRateAtShutdown) {
  const auto disk = std::make_shared<FakeStorage>();
  FakeEngine({.kv_cache_bytes = BytesFor(2048), .tiers = {.disk_write_bytes_per_second = 1}},
             {.disk = disk})
      .Ask(Prompt(1, 1000));
  EXPECT_EQ(disk->blocks.size(), 62);
}

TEST(Replicas, SharePrefixesAndKeepTheirOwnCopies) {
  const auto remote = std::make_shared<FakeStorage>();
  const auto disk = std::make_shared<FakeStorage>();
  const EngineOptions options{.kv_cache_bytes = BytesFor(2048)};
  FakeEngine first(options, {.remote = remote});
  first.Ask(Prompt(1, 1000));
  EXPECT_EQ(FakeEngine(options, {disk, remote}).Ask(Prompt(1, 1000)).cached_tokens, 992);
  remote->blocks.clear();
  EXPECT_EQ(FakeEngine(options, {disk, remote}).Ask(Prompt(1, 1000)).cached_tokens, 992);
}

}  // namespace
}  // namespace kvkeep
