// Several replies to one prompt: forks, which go their own ways, and beams, which advance together.
#include <gtest/gtest.h>

#include <algorithm>

#include "support/checked_decoders.h"
#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

CheckedReplies SubmitForks(FakeEngine& fake, int32_t prompt_tokens, int32_t max_tokens,
                           int32_t count) {
  Request request{.prompt = Prompt(1, prompt_tokens), .max_tokens = max_tokens};
  const CheckedReplies replies = AddCheckedDecoders(request, fake.executor(), count);
  EXPECT_TRUE(fake.engine().Submit(std::move(request)));
  return replies;
}

std::shared_ptr<CheckedReply> SubmitBeams(FakeEngine& fake, int32_t prompt_tokens,
                                          int32_t max_tokens, int32_t width, uint32_t seed) {
  Request request{.prompt = Prompt(1, prompt_tokens), .max_tokens = max_tokens};
  const CheckedReplies replies = AddCheckedBeams(request, fake.executor(), width, seed);
  EXPECT_TRUE(fake.engine().Submit(std::move(request)));
  return replies.front();
}

int64_t PeakHeldBytes(FakeEngine& fake) {
  int64_t peak = 0;
  while (fake.Step()) peak = std::max(peak, fake.stats().held_bytes);
  return peak;
}

void ExpectWhole(const CheckedReply& reply, int32_t steps) {
  EXPECT_EQ(reply.outcome.value().reason, FinishReason::kLength);
  EXPECT_EQ(reply.steps, steps);
  EXPECT_EQ(reply.wrong_logits, 0);
}

TEST(Forks, ComputeAndHoldTheirPromptOnceEvenWithCachingOff) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(4096), .enable_prefix_caching = false});
  const CheckedReplies replies = SubmitForks(fake, 1000, 20, 4);
  EXPECT_EQ(PeakHeldBytes(fake), BytesFor(992 + 4 * 32));
  EXPECT_EQ(fake.stats().computed_tokens, 1000 + 4 * 19);
  for (const auto& reply : replies) ExpectWhole(*reply, 20);
  EXPECT_NE(replies[0]->paths, replies[1]->paths);
}

TEST(Forks, AllFinishThoughTheyOutgrowThePoolAndThePlaces) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(256), .max_num_seqs = 3});
  const CheckedReplies replies = SubmitForks(fake, 100, 156, 5);
  fake.RunAll();
  for (const auto& reply : replies) ExpectWhole(*reply, 156);
  EXPECT_GT(fake.stats().recomputed_tokens, 0);
}

TEST(Forks, OneCancelEndsThemAllAndNobodyElse) {
  for (const int steps : {0, 3}) {
    FakeEngine fake({.kv_cache_bytes = BytesFor(4096)});
    const CheckedReplies replies = SubmitForks(fake, 100, 50, 3);
    const auto bystander = fake.Submit(Prompt(2, 10), 50);
    for (int step = 0; step < steps; ++step) fake.Step();
    fake.engine().Cancel(RequestId{1});
    fake.RunAll();
    for (const auto& reply : replies) EXPECT_EQ(reply->outcome->reason, FinishReason::kCancelled);
    EXPECT_EQ(bystander->tokens.size(), 50);
  }
}

CheckedReplies SubmitAs(FakeEngine& fake, const std::string& tenant, int32_t count) {
  Request request{.prompt = Prompt(1, 20), .max_tokens = 10, .tenant = tenant};
  const CheckedReplies replies = AddCheckedDecoders(request, fake.executor(), count);
  EXPECT_TRUE(fake.engine().Submit(std::move(request)));
  return replies;
}

TEST(Forks, KeepAnotherTenantWaitingNoLongerThanSoManyRequestsDo) {
  const auto steps_behind = [](int32_t requests, int32_t forks) {
    FakeEngine fake({.kv_cache_bytes = BytesFor(8192), .max_num_seqs = 4});
    for (int32_t i = 0; i < requests; ++i) SubmitAs(fake, "a", forks);
    for (int step = 0; step < 3; ++step) fake.Step();
    const CheckedReplies other = SubmitAs(fake, "b", 1);
    int32_t steps = 0;
    for (; other[0]->steps == 0; ++steps) fake.Step();
    return steps;
  };
  EXPECT_LE(steps_behind(1, 128), steps_behind(128, 1));
  EXPECT_LE(steps_behind(128, 1), 10);
}

TEST(Forks, DoNotDisplaceALaterRequestThatIsRunning) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(8192), .max_num_seqs = 4});
  const auto first = fake.Submit(Prompt(3, 4), 2);
  fake.Step();
  const CheckedReplies replies = SubmitForks(fake, 2000, 10, 16);
  const CheckedReplies later = SubmitAs(fake, "b", 1);
  later[0]->deferrals = 3;
  fake.RunAll();
  for (const auto& reply : replies) ExpectWhole(*reply, 10);
  EXPECT_EQ(later[0]->outcome->preemptions, 0);
}

TEST(Forks, CountOneByOneAgainstTheQueue) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(8192),
                   .max_num_seqs = 1,
                   .admission = {.max_waiting_requests = 4}});
  SubmitAs(fake, "a", 1);
  const CheckedReplies five = SubmitAs(fake, "a", 5);
  fake.Step();
  const CheckedReplies four = SubmitAs(fake, "a", 4);
  fake.RunAll();
  EXPECT_EQ(five[0]->outcome->reason, FinishReason::kQueueFull);
  ExpectWhole(*four[3], 10);
}

TEST(Forks, ThatWaitFillTheQueueForTheirOwnTenantAlone) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(8192),
                   .max_num_seqs = 1,
                   .admission = {.max_waiting_requests = 4}});
  const CheckedReplies many = SubmitAs(fake, "a", 8);
  for (int step = 0; step < 3; ++step) fake.Step();
  const CheckedReplies own = SubmitAs(fake, "a", 1);
  const CheckedReplies other = SubmitAs(fake, "b", 1);
  fake.RunAll();
  EXPECT_EQ(own[0]->outcome->reason, FinishReason::kQueueFull);
  ExpectWhole(*other[0], 10);
  ExpectWhole(*many[7], 10);
}

TEST(DeferredChoices, DelayOnlyTheirOwnReply) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(8192)});
  const CheckedReplies slow = SubmitAs(fake, "a", 2);
  for (const auto& reply : slow) reply->deferrals = 40;
  const CheckedReplies quick = SubmitAs(fake, "b", 1);
  for (int step = 0; step < 10; ++step) fake.Step();
  ExpectWhole(*quick[0], 10);
  EXPECT_EQ(slow[0]->steps, 0);
  fake.RunAll();
  for (const auto& reply : slow) ExpectWhole(*reply, 10);
}

TEST(Beams, EightThatShareOnlyTheirPromptHoldLittleMoreThanOne) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(8192)});
  const auto reply = SubmitBeams(fake, 2048, 32, 8, 0);
  EXPECT_EQ(PeakHeldBytes(fake), BytesFor(2048 + 8 * 32));  // 1.108 times one's.
  ExpectWhole(*reply, 32);
}

TEST(Beams, ResumeAfterAPreemption) {
  for (const bool caching : {true, false}) {
    FakeEngine fake({.kv_cache_bytes = BytesFor(1024), .enable_prefix_caching = caching});
    fake.Submit(Prompt(2, 10), 1014);
    const auto reply = SubmitBeams(fake, 100, 600, 2, 7);
    fake.RunAll();
    ExpectWhole(*reply, 600);
    EXPECT_GT(reply->outcome->preemptions, 0);
  }
}

TEST(Beams, EndWithLengthWhenTheyAloneFillThePool) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(256)});
  const auto reply = SubmitBeams(fake, 128, 100, 4, 0);
  const auto next = fake.Submit(Prompt(2, 250), 6);
  fake.RunAll();
  ExpectWhole(*reply, 33);
  EXPECT_EQ(next->tokens.size(), 6);
}

TEST(Beams, MoreThanThePlacesAreRefused) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(256), .max_num_seqs = 3});
  Request request{.prompt = Prompt(1, 10)};
  AddCheckedBeams(request, fake.executor(), 4, 0);
  EXPECT_EQ(fake.engine().Submit(std::move(request)).error().field, "beam_decoder");
}

}  // namespace
}  // namespace kvkeep
