// Checkpoints of recurrent state leave the pool and come back.
#include <gmock/gmock.h>

#include <chrono>
#include <thread>

#include "lib/engine/state_fixture.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;
using testing::Gt;
using testing::Lt;
using testing::Pair;

class StateTiers : public StateTest {
 protected:
  void StartWith(const std::string& tier, EngineOptions options) {
    if (tier == "ram") options.tiers.ram_bytes = Bytes(16384, 64);
    Start(std::move(options), {.disk = tier == "disk" ? storage : nullptr,
                               .remote = tier == "remote" ? storage : nullptr});
  }

  // Leaves nothing else in a pool of Bytes(512, 1).
  void Flood() { Cached(Prompt(99, 511)); }

  std::shared_ptr<FakeStorage> storage = std::make_shared<FakeStorage>();
};

INSTANTIATE_TEST_SUITE_P(Each, StateTiers, kStateModels);

TEST_P(StateTiers, HoldWhatThePoolCannot) {
  for (const std::string tier : {"ram", "disk", "remote"}) {
    *storage = {};
    StartWith(tier, {.kv_cache_bytes = Bytes(512, 1)});
    for (uint32_t document = 0; document < 4; ++document) {
      EXPECT_EQ(Cached(Prompt(document, 500)), 0);
    }
    for (uint32_t document = 0; document < 4; ++document) {
      EXPECT_EQ(fake->Explain({.prompt = Prompt(document, 500)}).tier_tokens.at(tier), 496);
      Outcome outcome = fake->Ask(Prompt(document, 500), 1);
      EXPECT_EQ(outcome.cached_tokens, 496) << tier;
      EXPECT_EQ(outcome.restored_tokens[tier], 496);
    }
    EXPECT_EQ(fake->tier(tier).hit_bytes, 4 * Bytes(496, 1));
  }
}

TEST_P(StateTiers, ALongerPrefixTakesThePlaceOfThePoolsOnlyState) {
  for (const std::string tier : {"ram", "disk"}) {
    StartWith(tier, {.kv_cache_bytes = Bytes(512, 1)});
    Cached(Prompt(1, 500));
    Flood();
    Cached(Prompt(1, 96));  // Its checkpoint stays in the pool.
    EXPECT_EQ(Cached(Prompt(1, 500)), 496) << tier;
  }
}

TEST_P(StateTiers, APreemptedRequestComesBackWithItsExactState) {
  for (const std::string tier : {"ram", "disk", "remote"}) {
    for (const int32_t states : {1, 2}) {
      *storage = {};
      StartWith(tier, {.kv_cache_bytes = Bytes(512, states), .max_num_seqs = 1});
      const auto victim = fake->Submit({.prompt = Prompt(1, 200), .max_tokens = 50, .priority = 1});
      while (victim->tokens.size() < 20) fake->Step();
      fake->Ask(Prompt(2, 450), 60);
      EXPECT_EQ(victim->tokens, fake->executor().Expected(Prompt(1, 200), 50));
      EXPECT_EQ(fake->stats().swaps, 1);
      EXPECT_EQ(fake->stats().computed_tokens, 249 + 509) << tier << states;
    }
  }
}

TEST_P(StateTiers, RequestsThatOutgrowThePoolRecomputeNothing) {
  for (const std::string tier : {"ram", "disk", "remote"}) {
    *storage = {};
    StartWith(tier, {.kv_cache_bytes = Bytes(1024, 3)});
    for (uint32_t user = 0; user < 4; ++user) fake->Submit(Prompt(user, 200 + user), 600);
    fake->RunAll();
    EXPECT_EQ(fake->stats().preemptions > 0, is_hybrid());  // A state does not grow.
    EXPECT_EQ(fake->stats().computed_tokens, 4 * (200 + 599) + 6) << tier;
  }
}

TEST_P(StateTiers, ARestartHitsButNotForAnotherTenantNorAfterAnErasure) {
  for (const std::string tier : {"disk", "remote"}) {
    *storage = {};
    const auto cached = [&](const char* tenant, const std::vector<Token>& prompt) {
      return fake->Ask({.prompt = prompt, .max_tokens = 100, .tenant = tenant}).cached_tokens;
    };
    StartWith(tier, {});
    EXPECT_EQ(cached("a", Prompt(1, 500)), 0);
    // The ends of the prompt and of the reply, and none of the reply's other blocks.
    EXPECT_EQ(storage->blocks.size(),
              592 / 16 * layout.groups().size() + 2 * layout.state_groups().size());
    StartWith(tier, {});
    EXPECT_EQ(cached("b", Prompt(1, 500)), 0);
    EXPECT_EQ(cached("a", WithReply(Prompt(1, 500), 100)), 592);
    EXPECT_EQ(cached("a", Prompt(1, 500)), 496);
    fake->Erase("a");
    EXPECT_EQ(HitAfter(Prompt(1, 500), 500, "a"), 0);
    StartWith(tier, {});
    EXPECT_EQ(cached("a", Prompt(1, 500)), 0);
    EXPECT_EQ(cached("b", Prompt(1, 500)), 496);
  }
}

TEST_P(StateTiers, ALostPartMakesAShorterHitAndExplainNamesIt) {
  using enum MissReason;
  const std::vector<Token> prompt = Prompt(1, 300);
  // Loses the last block that was written of one size.
  const auto first_miss = [&](int64_t lost_bytes) {
    *storage = {};
    StartWith("disk", {.kv_cache_bytes = Bytes(512, 1)});
    fake->Ask({.prompt = prompt, .max_tokens = 1, .resume_points = {100}});
    const auto rank = [&](const auto& block) {
      return std::pair(std::ssize(block.second.payload) == lost_bytes, block.second.serial);
    };
    const Digest lost = std::ranges::max_element(storage->blocks, {}, rank)->first;
    Flood();
    EXPECT_EQ(HitAfter(prompt, 300), 288);
    storage->blocks.erase(lost);
    const Miss miss = fake->Explain({.prompt = prompt}).misses.at(0);
    EXPECT_EQ(Cached(prompt), 96);
    EXPECT_EQ(fake->stats().missed_tokens.at(miss.reason), 192);
    return miss;
  };
  for (const int64_t bytes : layout.state_groups()) {
    EXPECT_EQ(first_miss(bytes), (Miss{kCheckpointEvicted, 96, 192}));
  }
  if (is_hybrid()) {
    EXPECT_EQ(first_miss(layout.RowBytes()), (Miss{kEvicted, 96, 192}));
  }
}

TEST_P(StateTiers, ADamagedCheckpointIsAMissAndIsWrittenAgain) {
  StartWith("disk", {});
  Cached(Prompt(1, 300));
  for (auto& [name, block] : storage->blocks) {
    if (std::ssize(block.payload) == layout.state_groups().back()) block.payload[9] ^= std::byte{1};
  }
  for (const int32_t hit : {0, 288}) {
    StartWith("disk", {});
    EXPECT_EQ(Cached(Prompt(1, 300)), hit);
  }
}

TEST_P(StateTiers, ASlowLoadStillHitsAndOneThatHangsAddsOnlyTheTimeout) {
  StartWith("disk", {});
  Cached(Prompt(1, 4000));
  // Gives the hit, and the milliseconds of the request. It takes 4,000 and a few with no cache.
  const auto ask = [&](Instant::duration read_delay) {
    StartWith("disk", {});
    fake->io().read_delay = read_delay;
    const Instant start = fake->io().now;
    const int32_t cached = Cached(Prompt(1, 4000));
    EXPECT_EQ(fake->stats().held_bytes, 0);
    return std::pair(cached, (fake->io().now - start) / 1ms);
  };
  EXPECT_THAT(ask(0s), Pair(3984, Lt(100)));
  EXPECT_THAT(ask(1s), Pair(Gt(2000), Lt(2000)));
  EXPECT_THAT(ask(1000s), Pair(0, Lt(4000 + 250 + 50)));
}

TEST_P(StateTiers, ALateLoadGivesWayWhenItsRoomIsNeeded) {
  StartWith("disk", {});
  Cached(Prompt(1, 500));
  StartWith("disk", {.kv_cache_bytes = Bytes(512, 1)});
  fake->io().read_delay = 1000s;
  const Instant start = fake->io().now;
  EXPECT_EQ(Cached(Prompt(1, 500)), 0);
  EXPECT_LT(fake->io().now - start, 500ms + 250ms + 50ms);
  fake->io().now += 2000s;  // The read ends now, and must not land on the next request's state.
  EXPECT_EQ(fake->Ask(Prompt(2, 500), 8).completion_tokens, 8);
}

// Qwen3-Next's 36 recurrent layers, on a real folder with real threads.
TEST(LargeState, ComesBackFromADisk) {
  FakeExecutor executor(HybridFakeLayout(std::vector<int64_t>(36, 2'195'456)));
  ASSERT_GT(executor.info().layout.StateBytes(), 75 << 20);
  const TempDir root;
  const EngineOptions options{.kv_cache_bytes = 160 << 20,
                              .tiers = {.disk_directory = root.path() / "cache",
                                        .disk_bytes = 256 << 20,
                                        .state_directory = root.path() / "state",
                                        .timeout = std::chrono::minutes(1)}};
  for (const int32_t hit : {0, 96}) {
    const auto reply = std::make_shared<Reply>();
    const std::unique_ptr<Engine> engine = Engine::Create(executor, options).value();
    ASSERT_TRUE(engine->Submit({.prompt = Prompt(1, 100),
                                .max_tokens = 1,
                                .decoder = std::make_unique<GreedyDecoder>(reply)}));
    while (!reply->outcome) {
      if (!engine->Step(Engine::Clock::now())) std::this_thread::sleep_for(1ms);
    }
    EXPECT_EQ(reply->tokens, executor.Expected(Prompt(1, 100), 1));
    EXPECT_EQ(reply->outcome->cached_tokens, hit);
  }
}

}  // namespace
}  // namespace kvkeep
