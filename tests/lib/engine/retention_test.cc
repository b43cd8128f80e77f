// How long blocks are kept, and how many for one tenant.
#include <gtest/gtest.h>

#include <chrono>

#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

using std::chrono_literals::operator""s;

TEST(Retention, TheTtlCountsFromTheLastUseInPoolAndRam) {
  FakeEngine fake(
      {.kv_cache_bytes = BytesFor(512), .tiers = {.ram_bytes = BytesFor(4096)}, .cache_ttl = 10s});
  fake.token_time = {};
  fake.Ask(Prompt(1, 500));
  fake.RunFor(6s);
  fake.Ask(Prompt(2, 500));  // Moves the first to RAM, which must not make it younger.
  fake.RunFor(6s);
  EXPECT_EQ(fake.tier("ram").stored_bytes, 0);
  EXPECT_EQ(fake.Ask(Prompt(2, 500)).cached_tokens, 496);
  fake.RunFor(6s);
  EXPECT_GT(fake.stats().cached_bytes, 0);
  fake.RunFor(6s);
  EXPECT_EQ(fake.stats().cached_bytes + fake.tier("ram").stored_bytes, 0);
}

TEST(Retention, ALateWriteIsStampedWithTheLastUse) {
  const auto disk = std::make_shared<FakeStorage>();
  FakeEngine fake({.kv_cache_bytes = BytesFor(512), .tiers = {.disk_write_bytes_per_second = 100}},
                  {.disk = disk});
  fake.Ask(Prompt(1, 40));
  fake.RunFor(45s);
  ASSERT_EQ(disk->blocks.size(), 2);
  const auto gap = disk->blocks.begin()->second.used_at - disk->blocks.rbegin()->second.used_at;
  EXPECT_GT(std::chrono::abs(gap), 30s);  // The wall clock hardly moved, and the engine's did.
}

TEST(Retention, AQuotaCostsOnlyItsOwnTenant) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(4096),
                   .tiers = {.ram_bytes = BytesFor(4096)},
                   .cache_quota_bytes = {{"small", BytesFor(160)}}});
  const auto cached = [&](const char* tenant, uint32_t document) {
    return fake.Ask({.prompt = Prompt(document, 1000), .max_tokens = 1, .tenant = tenant})
        .cached_tokens;
  };
  cached("other", 0);
  for (int document = 0; document < 20; ++document) cached("small", document);
  EXPECT_EQ(fake.stats().cached_bytes, BytesFor(992 + 160));
  EXPECT_EQ(fake.tier("ram").stored_bytes, BytesFor(160));
  EXPECT_EQ(cached("small", 19), 320);
  EXPECT_EQ(cached("other", 0), 992);
}

// The tokens of a document that a pool of 1,024 still has, after `wait` and then a flood.
int32_t SurvivorsOfAFlood(CacheRetention retention, std::chrono::seconds wait) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(1024), .eviction_policy = EvictionPolicyKind::kLru});
  fake.Ask({.prompt = Prompt(0, 330), .max_tokens = 1, .retention = retention});
  fake.RunFor(wait);
  for (int document = 1; document < 9; ++document) fake.Ask(Prompt(document, 300));
  return fake.Ask(Prompt(0, 330)).cached_tokens;
}

TEST(Retention, ARetainedPrefixOutlastsAFloodUntilItsTimeIsUp) {
  EXPECT_EQ(SurvivorsOfAFlood({}, 1s), 0);
  EXPECT_EQ(SurvivorsOfAFlood({.time = 10s}, 1s), 320);
  EXPECT_EQ(SurvivorsOfAFlood({.time = 10s, .tokens = 100}, 1s), 96);
  EXPECT_EQ(SurvivorsOfAFlood({.time = 10s}, 11s), 0);
}

TEST(Retention, ATenantRetainsNoMoreThanItsQuotaAndAllNoMoreThanTheShare) {
  FakeEngine fake(
      {.kv_cache_bytes = BytesFor(1024), .cache_quota_bytes = {{"small", BytesFor(160)}}});
  const auto retain = [&](const char* tenant) {
    return fake
        .Ask({.prompt = Prompt(1, 800), .max_tokens = 1, .tenant = tenant, .retention = {100s}})
        .retained_tokens;
  };
  EXPECT_EQ(retain("small"), 160);
  EXPECT_EQ(retain("large"), 512 - 160);
  EXPECT_EQ(fake.stats().retained_bytes, BytesFor(512));
}

TEST(Retention, RetainedBlocksYieldToARequestAndKeepTheirHead) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(1024)});
  fake.Ask({.prompt = Prompt(1, 490), .max_tokens = 1, .retention = {100s}});
  EXPECT_EQ(fake.Ask(Prompt(2, 860)).reason, FinishReason::kLength);
  EXPECT_EQ(fake.Ask(Prompt(1, 490)).cached_tokens, 160);
}

TEST(Retention, RetainedBlocksStillExpireAndAreErased) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(1024), .cache_ttl = 10s});
  const auto retain = [&] {
    fake.Ask({.prompt = Prompt(1, 100), .max_tokens = 1, .tenant = "a", .retention = {100s}});
    EXPECT_EQ(fake.stats().retained_bytes, BytesFor(96));
  };
  retain();
  fake.RunFor(11s);
  EXPECT_EQ(fake.stats().cached_bytes + fake.stats().retained_bytes, 0);
  retain();
  fake.Erase("a");
  EXPECT_EQ(fake.stats().cached_bytes + fake.stats().retained_bytes, 0);
}

TEST(Retention, AResetEmptiesMemoryAndLeavesStores) {
  for (const bool with_disk : {false, true}) {
    FakeEngine fake({.kv_cache_bytes = BytesFor(512), .tiers = {.ram_bytes = BytesFor(4096)}},
                    {.disk = with_disk ? std::make_shared<FakeStorage>() : nullptr});
    fake.Ask(Prompt(1, 500));
    fake.Ask(Prompt(2, 500));
    int64_t bytes_when_done = -1;
    fake.engine().ResetPrefixCache(
        [&] { bytes_when_done = fake.stats().cached_bytes + fake.tier("ram").stored_bytes; });
    fake.Step();
    EXPECT_EQ(bytes_when_done, 0);
    EXPECT_EQ(fake.Ask(Prompt(1, 500)).cached_tokens, with_disk ? 496 : 0);
  }
}

}  // namespace
}  // namespace kvkeep
