// What the engine says about hits and misses, before and after they happen.
#include <gmock/gmock.h>

#include <chrono>
#include <memory>
#include <random>
#include <string>
#include <tuple>

#include "support/every_tier.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

using std::chrono_literals::operator""s;
using testing::ElementsAre;
using enum MissReason;

Explanation Explain(FakeEngine& fake, std::vector<Token> prompt, std::string tenant = "",
                    std::string salt = "") {
  return fake.Explain(
      {.prompt = std::move(prompt), .tenant = std::move(tenant), .cache_salt = std::move(salt)});
}

std::vector<Token> Stamped(int32_t before, uint32_t time, int32_t after) {
  return Join(Join(Prompt(1, before), std::vector<Token>(5, time)), Prompt(2, after));
}

TEST(Explain, NamesThePlaceOfATimestamp) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(16384)});
  EXPECT_THAT(Explain(fake, Stamped(2003, 1, 2000)).misses, ElementsAre(Miss{kNeverSeen, 0, 4008}));
  fake.Ask(Stamped(2003, 1, 2000));
  EXPECT_THAT(Explain(fake, Stamped(2003, 1, 2000)).misses,
              ElementsAre(Miss{kPartialBlock, 4000, 8}));
  EXPECT_THAT(Explain(fake, Stamped(2003, 2, 2000)).misses,
              ElementsAre(Miss{kDiverged, 2000, 2008, 2003}));
  EXPECT_EQ(fake.Ask(Stamped(2003, 2, 2000)).cached_tokens, 2000);
  EXPECT_EQ(fake.stats().missed_tokens.at(kDiverged), 2008);
  EXPECT_EQ(fake.stats().missed_tokens.at(kNeverSeen), 4008);
}

TEST(Explain, ACommonOpeningIsADivergenceOnlyIfMoreIsCommon) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(4096)});
  fake.Ask(Stamped(3, 1, 500));
  fake.Ask(Prompt(7, 100));
  EXPECT_THAT(Explain(fake, Stamped(3, 2, 500)).misses, ElementsAre(Miss{kDiverged, 0, 508, 3}));
  EXPECT_THAT(Explain(fake, Join(Prompt(1, 3), Prompt(9, 500))).misses,
              ElementsAre(Miss{kNeverSeen, 0, 503}));
}

TEST(Explain, WhatFollowsAnEarlierPromptOrItsReplyIsNew) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(4096)});
  fake.Ask(Prompt(1, 96), 21);
  const std::vector<Token> turn = Join(Prompt(1, 96), fake.executor().Expected(Prompt(1, 96), 21));
  EXPECT_THAT(Explain(fake, Join(Prompt(1, 96), Prompt(2, 50))).misses,
              ElementsAre(Miss{kNeverSeen, 96, 50}));
  EXPECT_THAT(Explain(fake, Join(turn, Prompt(2, 50))).misses,
              ElementsAre(Miss{kPartialBlock, 112, 4}, Miss{kNeverSeen, 116, 51}));
}

TEST(Explain, TellsEvictedFromExpired) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(512), .cache_ttl = 10s});
  fake.token_time = {};
  fake.Ask(Prompt(1, 320), 1);
  fake.Ask(Prompt(2, 320), 1);
  const std::vector<Token> longer = Join(Prompt(1, 320), Prompt(3, 10));
  EXPECT_THAT(Explain(fake, longer).misses,
              ElementsAre(Miss{kEvicted, 192, 128}, Miss{kNeverSeen, 320, 10}));
  fake.RunFor(11s);
  EXPECT_THAT(Explain(fake, longer).misses,
              ElementsAre(Miss{kExpired, 0, 320}, Miss{kNeverSeen, 320, 10}));
  fake.Ask(longer);
  EXPECT_EQ(fake.stats().missed_tokens.at(kExpired), 320);
}

TEST(Explain, ShowsNothingOfAnotherTenantOrSaltOrFromBeforeAnErasure) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(4096)});
  const auto unknown = ElementsAre(Miss{kNeverSeen, 0, 205});
  for (const char* tenant : {"a", "kept"}) {
    fake.Ask(
        {.prompt = Stamped(100, 1, 100), .max_tokens = 1, .tenant = tenant, .cache_salt = "s"});
  }
  for (const uint32_t time : {1, 2}) {
    EXPECT_EQ(Explain(fake, Stamped(100, time, 100), "a", "s").cached_tokens, time == 1 ? 192 : 96);
    EXPECT_THAT(Explain(fake, Stamped(100, time, 100), "b", "s").misses, unknown);
    EXPECT_THAT(Explain(fake, Stamped(100, time, 100), "a", "t").misses, unknown);
  }
  fake.Erase("a");
  EXPECT_THAT(Explain(fake, Stamped(100, 1, 100), "a", "s").misses, unknown);
  EXPECT_EQ(Explain(fake, Stamped(100, 2, 100), "kept", "s").misses.at(0).reason, kDiverged);
}

TEST(Explain, ComputesNothingAndSavesNothingFromEviction) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(512)});
  fake.Ask(Prompt(1, 256), 1);
  fake.Ask(Prompt(2, 256), 1);
  const EngineStats before = fake.stats();
  EXPECT_EQ(Explain(fake, Prompt(1, 257)).cached_tokens, 256);
  EXPECT_EQ(fake.stats().steps, before.steps);
  EXPECT_EQ(fake.stats().missed_tokens, before.missed_tokens);
  fake.Ask(Prompt(3, 256), 1);
  EXPECT_EQ(Explain(fake, Prompt(1, 257)).cached_tokens, 0);
  EXPECT_EQ(Explain(fake, Prompt(2, 257)).cached_tokens, 256);
}

TEST(Explain, SaysWhenCachingIsOff) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(512), .enable_prefix_caching = false});
  fake.Ask(Prompt(1, 100));
  EXPECT_THAT(Explain(fake, Prompt(1, 100)).misses, ElementsAre(Miss{kCachingOff, 0, 100}));
}

TEST(Explain, RefusesABadPromptAndAFlood) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(512)});
  int answers = 0;
  const auto ask = [&](int32_t tokens) {
    return fake.engine().Explain({.prompt = Prompt(1, tokens)}, [&](const auto&) { ++answers; });
  };
  EXPECT_EQ(ask(600).error().code, ErrorCode::kContextLengthExceeded);
  for (int i = 0; i < 256; ++i) ASSERT_TRUE(ask(20));
  EXPECT_EQ(ask(20).error().code, ErrorCode::kOverloaded);
  EXPECT_TRUE(fake.engine().Explain({.prompt = Prompt(1, 20), .tenant = "b"}, [](const auto&) {}));
  fake.Step();
  EXPECT_EQ(answers, 256);
}

TEST(Explain, ARefusedQuestionDoesNotReachTheRemoteTier) {
  const auto remote = std::make_shared<FakeStorage>();
  FakeEngine fake({.kv_cache_bytes = BytesFor(512)}, {.remote = remote});
  const auto blocks_asked_for = [&](const std::string& tenant) {
    const int64_t before = remote->blocks_asked;
    std::ignore =
        fake.engine().Explain({.prompt = Prompt(1, 20), .tenant = tenant}, [](const auto&) {});
    fake.io().Run();
    return remote->blocks_asked - before;
  };
  for (int i = 0; i < 256; ++i) ASSERT_GT(blocks_asked_for("a"), 0);
  EXPECT_EQ(blocks_asked_for("a"), 0);
  EXPECT_GT(blocks_asked_for("b"), 0);
}

class ExplainTier : public TierTest {};

TEST_P(ExplainTier, ForetellsEveryHitAndItsTier) {
  using Kind = AttentionSpan::Kind;
  for (const Layout& layout : {FakeLayout(), FakeLayout({{}, {Kind::kSliding, 40}})}) {
    Start(512, FakeExecutor(layout));
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    int32_t restored = 0;
    for (int turn = 0; turn < 30; ++turn) {
      const uint32_t head = random() % 4;
      const auto prompt = Join(Prompt(head, 100 + 70 * head), Prompt(random() % 3, 60));
      const int64_t touched = storage->blocks_touched;
      const Explanation foretold = Explain(*fake, prompt);
      EXPECT_EQ(storage->blocks_touched, touched);
      Outcome outcome = fake->Ask(prompt);
      EXPECT_EQ(foretold.cached_tokens, outcome.cached_tokens);
      EXPECT_EQ(foretold.tier_tokens.at(GetParam()), outcome.restored_tokens[GetParam()]);
      restored += outcome.restored_tokens[GetParam()];
    }
    EXPECT_GT(restored, 0);
    const EngineStats stats = fake->stats();
    int64_t missed = 0;
    for (const auto& [reason, tokens] : stats.missed_tokens) missed += tokens;
    EXPECT_EQ(missed, stats.prefix_cache_queries - stats.prefix_cache_hits);
  }
}

INSTANTIATE_TEST_SUITE_P(Tiers, ExplainTier, kEveryTier);

}  // namespace
}  // namespace kvkeep
