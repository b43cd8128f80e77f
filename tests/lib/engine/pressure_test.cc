// Scheduling when requests compete for memory and for the step.
#include <gmock/gmock.h>

#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

using testing::ElementsAre;
using Work = FakeExecutor::Work;

TEST(Pressure, AFullPoolPreemptsAndEveryRequestFinishes) {
  for (const bool caching : {true, false}) {
    FakeEngine fake({.kv_cache_bytes = BytesFor(2048), .enable_prefix_caching = caching});
    std::vector<std::shared_ptr<Reply>> replies(4);
    for (int user = 0; user < 4; ++user) replies[user] = fake.Submit(Prompt(user, 600), 600);
    fake.RunAll();
    for (int user = 0; user < 4; ++user) {
      EXPECT_EQ(replies[user]->tokens, fake.executor().Expected(Prompt(user, 600), 600));
      EXPECT_EQ(replies[user]->outcome->cached_tokens, 0);
      EXPECT_LE(replies[user]->outcome->preemptions, user);
    }
    EXPECT_GT(fake.stats().preemptions, 0);
  }
}

TEST(Pressure, MaxTokensIsACapAndNotAReservation) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(4096)});
  const auto first = fake.Submit(Prompt(1, 1000), 65535);
  const auto second = fake.Submit(Prompt(2, 1000), 65535);
  while (second->tokens.empty()) fake.Step();
  EXPECT_FALSE(first->outcome);
  fake.RunAll();
  for (const auto& reply : {first, second}) {
    EXPECT_EQ(reply->outcome->reason, FinishReason::kLength);
    EXPECT_EQ(reply->outcome->completion_tokens, 3096);
  }
}

TEST(Pressure, ALongPromptDelaysAStreamByOneChunk) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(8192), .max_num_batched_tokens = 129});
  fake.Submit(Prompt(1, 10), 100);
  fake.Step();
  fake.Submit(Prompt(2, 4000), 1);
  for (int32_t step = 0; step < 4000 / 128; ++step) {
    fake.Step();
    ASSERT_THAT(fake.executor().last_step(),
                ElementsAre(Work{10 + step, 1}, Work{128 * step, 128}));
  }
}

TEST(Pressure, AShortPromptAnswersDuringALongPrefill) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(8192)});
  const auto long_prompt = fake.Submit(Prompt(1, 4000), 1);
  fake.Step();
  const auto short_prompt = fake.Submit(Prompt(2, 100), 1);
  fake.Step();
  EXPECT_TRUE(short_prompt->outcome);
  EXPECT_FALSE(long_prompt->outcome);
}

TEST(Pressure, NoMoreRunThanMaxNumSeqs) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(8192), .max_num_seqs = 2});
  for (int user = 0; user < 5; ++user) fake.Submit(Prompt(user, 10), 10);
  fake.Step();
  EXPECT_EQ(fake.stats().requests_running, 2);
  EXPECT_EQ(fake.stats().requests_waiting, 3);
}

TEST(Pressure, RecomputedPromptTokensDoNotCountAsCached) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(512)});
  fake.Ask(Prompt(2, 100));
  fake.Submit(Prompt(1, 40), 472);  // Grows to fill the pool.
  const auto victim = fake.Submit(Prompt(2, 100), 400);
  fake.RunAll();
  EXPECT_EQ(fake.stats().prefix_cache_hits, 96);
  EXPECT_EQ(victim->outcome->preemptions, 1);
  EXPECT_EQ(victim->outcome->cached_tokens, 0);
}

enum class State { kQueued, kPrefill, kDecode, kPreempted };

class Cancel : public testing::TestWithParam<State> {};

TEST_P(Cancel, FreesBlocksWithinAStepAndSparesABystander) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(512), .max_num_batched_tokens = 64});
  const auto bystander = fake.Submit(Prompt(1, 32), 300);
  const auto leaver = fake.Submit(Prompt(2, GetParam() == State::kQueued ? 500 : 200), 300);
  fake.Step();
  if (GetParam() == State::kDecode) {
    while (leaver->tokens.empty()) fake.Step();
  } else if (GetParam() == State::kPreempted) {
    while (fake.stats().preemptions == 0) ASSERT_TRUE(fake.Step());
  }
  const bool waits = GetParam() == State::kQueued || GetParam() == State::kPreempted;
  ASSERT_EQ(fake.stats().requests_waiting, waits ? 1 : 0);

  const size_t tokens_before = leaver->tokens.size();
  fake.engine().Cancel(leaver->id);
  fake.Step();
  EXPECT_EQ(leaver->outcome.value().reason, FinishReason::kCancelled);
  EXPECT_EQ(leaver->tokens.size(), tokens_before);
  EXPECT_EQ(fake.stats().held_bytes, BytesFor(32 + std::ssize(bystander->tokens) - 1));
  fake.RunAll();
  EXPECT_EQ(bystander->tokens, fake.executor().Expected(Prompt(1, 32), 300));
  EXPECT_EQ(fake.stats().held_bytes, 0);
}

INSTANTIATE_TEST_SUITE_P(InEveryState, Cancel,
                         testing::Values(State::kQueued, State::kPrefill, State::kDecode,
                                         State::kPreempted));

}  // namespace
}  // namespace kvkeep
