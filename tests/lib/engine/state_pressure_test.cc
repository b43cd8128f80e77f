// Recurrent state and its checkpoints when memory is short, or is limited by a tenant's terms.
#include <gmock/gmock.h>

#include <chrono>

#include "lib/engine/state_fixture.h"
#include "support/checked_decoders.h"

namespace kvkeep {
namespace {

using std::chrono_literals::operator""s;

using StatePressure = StateTest;
INSTANTIATE_TEST_SUITE_P(Each, StatePressure, kStateModels);

TEST_P(StatePressure, APoolOfOneStateServesAndASmallerOneIsRefused) {
  Start({.kv_cache_bytes = Bytes(512, 1)});
  EXPECT_EQ(fake->engine().max_model_len(), is_hybrid() ? 512 : 8192);
  EXPECT_EQ(fake->Ask(Prompt(1, 400), 112).completion_tokens, 112);
  const auto refused = Engine::Create(fake->executor(), {.kv_cache_bytes = Bytes(16, 1) - 1});
  EXPECT_THAT(refused.error().message, testing::HasSubstr("recurrent state"));
}

TEST_P(StatePressure, RequestsThatOutgrowThePoolAllFinish) {
  for (const int32_t states : {1, 2, 4}) {
    Start({.kv_cache_bytes = Bytes(512, states)});
    CheckedReplies replies;
    for (uint32_t user = 0; user < 4; ++user) {
      Request request{.prompt = Prompt(user, 100), .max_tokens = 200};
      for (const auto& reply : AddCheckedDecoders(request, fake->executor(), user == 0 ? 5 : 1)) {
        replies.push_back(reply);
      }
      ASSERT_TRUE(fake->engine().Submit(std::move(request)));
    }
    fake->RunAll();
    EXPECT_GT(fake->stats().preemptions, 0);
    for (const auto& reply : replies) {
      EXPECT_EQ(reply->steps, 200);
      EXPECT_EQ(reply->wrong_logits, 0);
    }
  }
}

TEST_P(StatePressure, APreemptedRequestRecomputesNothing) {
  // In its prefill, at the end of a block of its reply, and within one.
  for (const int32_t computed : {64, 208, 213}) {
    Start({.max_num_seqs = 1, .max_num_batched_tokens = 256});
    const auto victim = fake->Submit({.prompt = Prompt(1, 200), .max_tokens = 50, .priority = 1});
    while (fake->stats().computed_tokens < computed) fake->Step();
    fake->Ask(Prompt(2, 100), 30);
    EXPECT_EQ(victim->outcome->preemptions, 1);
    EXPECT_EQ(victim->tokens, fake->executor().Expected(Prompt(1, 200), 50));
    EXPECT_EQ(fake->stats().computed_tokens, 249 + 129) << computed;
  }
}

TEST_P(StatePressure, ACrowdThatThePoolTakesInTurnsComputesItsSystemPromptOnce) {
  for (const int32_t states : {2, 4, 6}) {
    Start({.kv_cache_bytes = Bytes(2000 + 96 * states, states)});
    std::vector<std::shared_ptr<Reply>> replies(16);
    for (uint32_t user = 0; user < 16; ++user) {
      replies[user] = fake->Submit(Join(Prompt(0, 2000), Prompt(user + 1, 50)), 20 + user);
    }
    fake->RunAll();
    EXPECT_EQ(fake->stats().computed_tokens, 2000 + 16 * (50 + 19) + 120) << states;
    EXPECT_EQ(replies[15]->tokens,
              fake->executor().Expected(Join(Prompt(0, 2000), Prompt(16, 50)), 35));
  }
}

TEST_P(StatePressure, ACheckpointThatSavesLittleGoesBeforeOneThatSavesMuch) {
  const auto survivor = [&](EvictionPolicyKind policy) {
    Start({.kv_cache_bytes = Bytes(1024, 6), .eviction_policy = policy});
    Cached(Prompt(0, 500));
    for (uint32_t other = 1; other <= 12; ++other) Cached(Prompt(other, 20));
    return Cached(Prompt(0, 500));
  };
  EXPECT_EQ(survivor(EvictionPolicyKind::kDefault), 496);
  EXPECT_EQ(survivor(EvictionPolicyKind::kLru), 0);
}

TEST_P(StatePressure, ARetainedPrefixOutlastsAFloodUntilItsTimeIsUp) {
  const auto survivor = [&](CacheRetention retention, std::chrono::seconds wait) {
    Start({.kv_cache_bytes = Bytes(1024, 6), .eviction_policy = EvictionPolicyKind::kLru});
    const Outcome outcome =
        fake->Ask({.prompt = Prompt(0, 330), .max_tokens = 30, .retention = retention});
    fake->RunFor(wait);
    for (uint32_t other = 1; other < 9; ++other) Cached(Prompt(other, 300));
    return std::pair(outcome.retained_tokens, Cached(WithReply(Prompt(0, 330), 30)));
  };
  EXPECT_EQ(survivor({}, 1s), std::pair(0, 0));
  EXPECT_EQ(survivor({.time = 10s}, 1s), std::pair(352, 352));
  EXPECT_EQ(survivor({.time = 10s, .tokens = 100}, 1s), std::pair(96, 96));
  EXPECT_EQ(survivor({.time = 10s}, 11s), std::pair(352, 0));
}

TEST_P(StatePressure, AQuotaCountsCheckpointsAndCostsOnlyItsOwnTenant) {
  const int64_t document_bytes = Bytes(192, 1);
  Start({.cache_quota_bytes = {{"small", 2 * document_bytes}}});
  for (uint32_t document = 0; document < 5; ++document) {
    for (const char* tenant : {"small", "other"}) {
      fake->Ask({.prompt = Prompt(document, 200), .max_tokens = 1, .tenant = tenant});
    }
  }
  EXPECT_EQ(fake->stats().cached_bytes, 7 * document_bytes);
  for (uint32_t document = 0; document < 5; ++document) {
    EXPECT_EQ(HitAfter(Prompt(document, 200), 200, "small"), document < 3 ? 0 : 192);
    EXPECT_EQ(HitAfter(Prompt(document, 200), 200, "other"), 192);
  }
}

TEST_P(StatePressure, ACheckpointExpiresAfterItsLastUse) {
  Start({.cache_ttl = 10s}).token_time = {};
  Cached(Prompt(1, 200));
  for (int use = 0; use < 2; ++use) {
    fake->io().now += 6s;
    EXPECT_EQ(Cached(Prompt(1, 200)), 192);
  }
  fake->io().now += 11s;
  fake->Step();
  EXPECT_EQ(fake->stats().cached_bytes + fake->stats().checkpoint_bytes, 0);
  EXPECT_EQ(fake->Explain({.prompt = Prompt(1, 200)}).misses.at(0),
            (Miss{MissReason::kExpired, 0, 192}));
}

}  // namespace
}  // namespace kvkeep
