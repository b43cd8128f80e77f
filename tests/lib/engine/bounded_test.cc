// Requests under a window or a budget. FakeEngine::Ask checks each answer against a cold run that
// keeps to the same bound.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "support/checked_decoders.h"
#include "support/every_tier.h"
#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

// Both keep 256 tokens, and drop 32 at positions 288, 320 and so on.
constexpr ContextBound kWindowBound{.window_tokens = 240, .sink_tokens = 16};
constexpr ContextBound kBudgetBound{.budget_tokens = 256};
constexpr int32_t kFirstDrop = 288;

Request Bounded(std::vector<Token> prompt, const ContextBound& bound, int32_t max_tokens = 4) {
  return {.prompt = std::move(prompt), .max_tokens = max_tokens, .context_bound = bound};
}

class EitherBound : public testing::TestWithParam<ContextBound> {};
INSTANTIATE_TEST_SUITE_P(Bounds, EitherBound, testing::Values(kWindowBound, kBudgetBound));

TEST_P(EitherBound, ServesAPromptLongerThanThePool) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(kFirstDrop)});
  EXPECT_EQ(fake.engine().max_model_len(), kFirstDrop);
  EXPECT_EQ(fake.engine().max_model_len(GetParam()), 8192);
  const Outcome outcome = fake.Ask(Bounded(Prompt(1, 2000), GetParam(), 100));
  EXPECT_EQ(outcome.dropped_tokens, 2080 - 256);
  EXPECT_EQ(outcome.preemptions, 0);
}

TEST_P(EitherBound, DoesNotRaiseTheContextOfAPoolThatCannotHoldIt) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(kFirstDrop - 16), .context_bound = GetParam()});
  EXPECT_EQ(fake.engine().max_model_len(), kFirstDrop - 16);
}

TEST_P(EitherBound, ReturnsDroppedBlocksToThePool) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(4096), .context_bound = GetParam()});
  const auto reply = fake.Submit(Prompt(1, 1000), 100);
  int64_t most_bytes = 0;
  while (fake.Step()) most_bytes = std::max(most_bytes, fake.stats().held_bytes);
  EXPECT_EQ(most_bytes, BytesFor(kFirstDrop));
  EXPECT_EQ(reply->tokens, fake.executor().Expected(Prompt(1, 1000), 100, GetParam()));
  EXPECT_NE(reply->tokens, fake.executor().Expected(Prompt(1, 1000), 100));
}

TEST_P(EitherBound, CountsADropOnlyOnceAQueryHasMissedIt) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(4096)});
  EXPECT_EQ(fake.Ask(Bounded(Prompt(1, kFirstDrop), GetParam(), 1)).dropped_tokens, 0);
  EXPECT_EQ(fake.Ask(Bounded(Prompt(1, kFirstDrop), GetParam(), 2)).dropped_tokens, 32);
  EXPECT_EQ(fake.Ask(Prompt(1, 1000)).dropped_tokens, std::nullopt);
}

TEST_P(EitherBound, AdmitsAsManyAsTheirBoundsFit) {
  FakeEngine fake({.kv_cache_bytes = 4 * BytesFor(kFirstDrop), .context_bound = GetParam()});
  for (int user = 0; user < 5; ++user) fake.Submit(Prompt(user, 3000), 50);
  for (int step = 0; step < 50; ++step) {
    fake.Step();
    EXPECT_EQ(fake.stats().requests_running, 4);
  }
  fake.RunAll();
  EXPECT_EQ(fake.stats().preemptions, 0);
}

TEST_P(EitherBound, SharesWithOthersOnlyWhatCameBeforeTheFirstDrop) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(8192)});
  const auto cached = [&](const ContextBound& bound) {
    return fake.Ask(Bounded(Prompt(1, 1000), bound)).cached_tokens;
  };
  EXPECT_EQ(cached(GetParam()), 0);
  EXPECT_EQ(cached({}), kFirstDrop);
  EXPECT_EQ(cached({.window_tokens = 224, .sink_tokens = 32}), kFirstDrop);
  EXPECT_EQ(cached({.window_tokens = 128, .budget_tokens = 256}), kFirstDrop);
  EXPECT_EQ(cached({.window_tokens = 1000}), 992);  // It drops nothing here.
  EXPECT_EQ(cached(GetParam()), 992);
}

TEST_P(EitherBound, TheNextTurnHitsThoughEveryDroppedBlockIsGone) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(kFirstDrop), .context_bound = GetParam()});
  std::vector<Token> chat;
  for (int turn = 0; turn < 4; ++turn) {
    const auto computed = static_cast<int32_t>(std::max<size_t>(chat.size(), 1) - 1);
    chat = Join(chat, Prompt(turn, 500));
    EXPECT_EQ(fake.Ask(chat, 45).cached_tokens, computed / 16 * 16);
    chat = Join(chat, fake.executor().Expected(chat, 45, GetParam()));
  }
}

TEST_P(EitherBound, ALongPromptLeavesOthersBlocksAndItsOwnEndCached) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048)});
  fake.Ask(Prompt(2, 200));
  fake.Ask(Bounded(Prompt(1, 5000), GetParam(), 2500));
  EXPECT_EQ(fake.Ask(Bounded(Prompt(1, 5000), GetParam())).cached_tokens, 4992);
  EXPECT_EQ(fake.Ask(Prompt(2, 200)).cached_tokens, 192);
}

TEST_P(EitherBound, AnyChunkingGivesTheSameAnswer) {
  for (const int32_t step_tokens : {1, 7, 33, 512}) {
    FakeEngine fake({.kv_cache_bytes = BytesFor(1024), .max_num_batched_tokens = step_tokens});
    EXPECT_EQ(fake.Ask(Bounded(Prompt(1, 500), GetParam(), 50)).dropped_tokens, 288);
  }
}

TEST_P(EitherBound, ForksAndBeamsEachKeepToIt) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048)});
  for (const bool beams : {false, true}) {
    Request request = Bounded(Prompt(1, 310), GetParam(), 120);
    const CheckedReplies replies = beams ? AddCheckedBeams(request, fake.executor(), 3, 1)
                                         : AddCheckedDecoders(request, fake.executor(), 3);
    ASSERT_TRUE(fake.engine().Submit(std::move(request)));
    fake.RunAll();
    for (const auto& reply : replies) {
      EXPECT_EQ(reply->steps, 120);
      EXPECT_EQ(reply->wrong_logits, 0);
    }
  }
}

TEST(Bounded, RefusesBoundsThatCannotBe) {
  FakeExecutor executor;
  const auto error = [&](const ContextBound& bound) {
    const auto engine =
        Engine::Create(executor, {.kv_cache_bytes = BytesFor(1024), .context_bound = bound});
    return engine ? "" : engine.error().message;
  };
  EXPECT_THAT(error({.window_tokens = -1}), testing::HasSubstr("not -1"));
  EXPECT_THAT(error({.window_tokens = 60, .budget_tokens = 64}), testing::HasSubstr("the 64 of"));
  EXPECT_EQ(error({.window_tokens = 59, .budget_tokens = 64}), "");
  executor.mutable_info().rating_id.clear();
  EXPECT_THAT(error(kBudgetBound), testing::HasSubstr("rates blocks"));
  EXPECT_EQ(error(kWindowBound), "");

  FakeEngine fake({.kv_cache_bytes = BytesFor(1024)}, {}, executor);
  Request request = Bounded(Prompt(1, 10), kBudgetBound);
  AddCheckedDecoders(request, executor, 1);
  EXPECT_EQ(fake.engine().Submit(std::move(request)).error().code, ErrorCode::kUnsupported);
  EXPECT_EQ(fake.engine().max_model_len(kBudgetBound), 0);
}

class BoundedInStore : public TierTest {};
INSTANTIATE_TEST_SUITE_P(Stores, BoundedInStore, kEveryStore);

TEST_P(BoundedInStore, AWindowLoadsOnlyWhatItKeepsAfterARestart) {
  Start(kFirstDrop).Ask(Bounded(Prompt(1, 2000), kWindowBound));
  const Outcome outcome = Start(kFirstDrop).Ask(Bounded(Prompt(1, 2000), kWindowBound));
  EXPECT_EQ(outcome.cached_tokens, 1984);
  EXPECT_EQ(outcome.restored_tokens.at(GetParam()), 1984);
  EXPECT_EQ(tier().hit_blocks, 16);
}

TEST_P(BoundedInStore, AShorterHitInThePoolMakesWayForALongerOne) {
  Start(kFirstDrop).Ask(Bounded(Prompt(1, 2000), kWindowBound));
  // This leaves room for one more block beside the prompt's start, and the window needs 15.
  EXPECT_EQ(Start(kFirstDrop).Ask(Prompt(1, 280)).cached_tokens, 272);
  EXPECT_EQ(fake->Ask(Bounded(Prompt(1, 2000), kWindowBound)).cached_tokens, 1984);
  EXPECT_EQ(tier().hit_blocks, 17 + 15);
}

TEST_P(BoundedInStore, ABudgetChoosesAgainFromStoredBlocksAfterARestart) {
  Start(kFirstDrop).Ask(Bounded(Prompt(1, 2000), kBudgetBound));
  EXPECT_EQ(Start(kFirstDrop).Ask(Bounded(Prompt(1, 2000), kBudgetBound)).cached_tokens, 1984);
  EXPECT_EQ(tier().hit_blocks, 124);

  // Now that the choices are known, only the survivors are needed.
  fake->Ask(Prompt(2, kFirstDrop - 4));
  EXPECT_EQ(fake->Ask(Bounded(Prompt(1, 2000), kBudgetBound)).cached_tokens, 1984);
  EXPECT_EQ(tier().hit_blocks, 124 + 16);
}

}  // namespace
}  // namespace kvkeep
