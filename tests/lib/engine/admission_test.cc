// Who starts when: classes, the watermark, aging, fairness, and the queue's bounds.
#include <gmock/gmock.h>

#include <algorithm>
#include <chrono>

#include "support/checked_decoders.h"
#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;
using testing::ElementsAre;
using Replies = std::vector<std::shared_ptr<Reply>>;
using Work = FakeExecutor::Work;

class Admission : public testing::Test {
 protected:
  FakeEngine& Start(int32_t pool_tokens, int32_t slots = 64,
                    const AdmissionOptions& admission = {}) {
    return fake.emplace(EngineOptions{
        .kv_cache_bytes = BytesFor(pool_tokens), .max_num_seqs = slots, .admission = admission});
  }

  // Every prompt is new.
  std::shared_ptr<Reply> Submit(int32_t prompt_tokens, int32_t max_tokens, int32_t priority = 0,
                                const std::string& tenant = "") {
    return fake->Submit({.prompt = Prompt(++seed, prompt_tokens),
                         .max_tokens = max_tokens,
                         .priority = priority,
                         .tenant = tenant});
  }

  void StepUntilStarted(const Reply& reply) {
    for (int step = 0; step < 100'000 && reply.tokens.empty(); ++step) fake->Step();
    ASSERT_FALSE(reply.tokens.empty());
  }

  static int64_t Count(const Replies& replies, std::optional<FinishReason> reason) {
    return std::ranges::count(replies, reason, [](const auto& reply) {
      return reply->outcome ? std::optional(reply->outcome->reason) : std::nullopt;
    });
  }

  std::optional<FakeEngine> fake;
  uint32_t seed = 1000;
};

TEST_F(Admission, LowerPriorityStartsFirstUnlessClassesAreOff) {
  for (const bool classes : {true, false}) {
    Start(1024, 1, {.enable_priorities = classes});
    const Replies replies = {Submit(10, 1, 2), Submit(10, 1, 1), Submit(10, 1, 0),
                             Submit(10, 1, -1)};
    for (int i = 0; i < 4; ++i) {
      fake->Step();
      EXPECT_TRUE(replies[classes ? 3 - i : i]->outcome);
    }
  }
}

TEST_F(Admission, BackgroundWaitsFromTheWatermarkUntilWellBelowIt) {
  Start(1600, 64, {.watermark = 0.5}).token_time = {};
  const auto large = Submit(700, 60);
  const auto small = Submit(60, 8);
  StepUntilStarted(*large);
  const auto early = Submit(10, 2, 1);
  StepUntilStarted(*early);  // 48% is held.

  const auto tipping = Submit(40, 4);
  const auto late = Submit(10, 2, 1);
  while (!tipping->outcome || !small->outcome) fake->Step();
  fake->Step();
  EXPECT_LT(fake->stats().held_bytes, BytesFor(800));
  EXPECT_TRUE(fake->stats().background_paused);
  EXPECT_EQ(fake->stats().background_waiting, 1);
  StepUntilStarted(*late);
  EXPECT_TRUE(large->outcome);
}

TEST_F(Admission, InteractiveWorkTakesMemoryAndPlacesFromBackgroundWork) {
  for (const int32_t slots : {1, 64}) {
    Start(1024, slots);
    const auto background = Submit(slots == 1 ? 10 : 700, 100, 1);
    StepUntilStarted(*background);
    const auto interactive = Submit(500, 1);
    fake->Step();
    EXPECT_TRUE(interactive->outcome);
    fake->RunAll();
    EXPECT_EQ(background->outcome->preemptions, 1);
    EXPECT_EQ(background->tokens.size(), 100);
  }
}

TEST_F(Admission, BackgroundIsPreemptedFirstThoughItIsOlder) {
  Start(1024);
  const auto background = Submit(100, 600, 1);
  StepUntilStarted(*background);
  const auto interactive = Submit(100, 600);
  fake->RunAll();
  EXPECT_EQ(interactive->outcome->preemptions, 0);
  EXPECT_EQ(background->outcome->preemptions, 1);
}

TEST_F(Admission, BackgroundPrefillComesInSmallChunksAndStandsAside) {
  Start(8192);
  Submit(4000, 1, 1);
  fake->Step();
  EXPECT_THAT(fake->executor().last_step(), ElementsAre(Work{0, 64}));
  Submit(600, 2);
  fake->Step();
  EXPECT_THAT(fake->executor().last_step(), ElementsAre(Work{0, 512}));
  fake->Step();
  EXPECT_THAT(fake->executor().last_step(), ElementsAre(Work{512, 88}));
  fake->Step();
  EXPECT_THAT(fake->executor().last_step(), ElementsAre(Work{600, 1}, Work{64, 32}));
}

TEST_F(Admission, BackgroundAgesUnderEndlessLoadAndDoesNotTakeOver) {
  Start(4096, 1, {.aging_time = 1s});
  Replies background(3);
  for (auto& reply : background) reply = Submit(10, 10, 1);
  std::shared_ptr<Reply> interactive = Submit(10, 10);
  const Instant start = fake->io().now;
  for (int done = 1; done <= 3; ++done) {
    while (Count(background, FinishReason::kLength) < done) {
      ASSERT_LT(fake->io().now - start, done * 1100ms);
      fake->Step();
      if (interactive->outcome) interactive = Submit(10, 10);
    }
    EXPECT_GE(fake->io().now - start, done * 1s);
  }
}

TEST_F(Admission, AnAgedRequestThatWaitsForALongReplyHoldsNobodyBack) {
  Start(4096, 64, {.aging_time = 100ms});
  StepUntilStarted(*Submit(1000, 3000));
  const auto large = Submit(4000, 1, 1);
  for (int i = 0; i < 50; ++i) {
    fake->RunFor(20ms);
    const auto small = Submit(10, 1);
    fake->Step();
    ASSERT_TRUE(small->outcome);
  }
  EXPECT_FALSE(large->outcome);
}

TEST_F(Admission, AnAgedRequestThatNeedsTheWholePoolStillStarts) {
  Start(1024, 64, {.aging_time = 100ms}).token_time = {};
  Submit(100, 100);
  fake->Step();
  const auto large = Submit(1000, 1, 1);
  for (int step = 0; step < 2000 && !large->outcome; ++step) {
    if (step % 40 == 0) Submit(100, 100);
    fake->Step();
  }
  EXPECT_TRUE(large->outcome);
}

TEST_F(Admission, AnAgedRequestYieldsAgainAfterItsBoost) {
  Start(8192, 1, {.aging_time = 1s}).token_time = {};
  const auto background = Submit(10, 5000, 1);
  int longest_wait = 0;
  for (int i = 0; i < 300; ++i) {
    const auto interactive = Submit(10, 10);
    int wait = 0;
    for (; !interactive->outcome; ++wait) fake->Step();
    longest_wait = std::max(longest_wait, wait);
  }
  EXPECT_NEAR(longest_wait, 110, 3);
  EXPECT_GE(background->tokens.size(), 200);
}

TEST_F(Admission, BackgroundIsNotPreemptedInVain) {
  Start(1024);
  Submit(600, 50);
  StepUntilStarted(*Submit(50, 40, 1));
  Submit(600, 1);
  fake->RunAll();
  EXPECT_EQ(fake->stats().preemptions, 0);
}

TEST_F(Admission, ManyForksStartWithThePlacesThatAreFree) {
  Start(4096, 4);
  const auto stream = Submit(10, 1000);
  Request request{.prompt = Prompt(1, 10), .max_tokens = 5};
  const CheckedReplies forks = AddCheckedDecoders(request, fake->executor(), 8);
  ASSERT_TRUE(fake->engine().Submit(std::move(request)));
  fake->RunFor(200ms);
  for (const auto& fork : forks) EXPECT_TRUE(fork->outcome);
  EXPECT_FALSE(stream->outcome);
}

TEST_F(Admission, AGroupThatHasBegunIsNeverRefused) {
  Start(1024, 1, {.max_waiting_requests = 2, .max_queue_time = 10ms});
  const auto group = std::make_shared<RequestGroup>();
  Replies replies;
  for (int i = 0; i < 10; ++i) {
    replies.push_back(fake->Submit({.prompt = Prompt(i, 10), .max_tokens = 20, .group = group}));
    if (i == 5) fake->Step();
  }
  const auto own = Submit(10, 1);
  const auto other = Submit(10, 1, 0, "other");
  fake->RunAll();
  EXPECT_EQ(Count(replies, FinishReason::kLength), 10);
  EXPECT_EQ(own->outcome->reason, FinishReason::kQueueFull);
  EXPECT_EQ(other->outcome->reason, FinishReason::kQueueTimeout);
}

TEST_F(Admission, TooManyWaitingTokensCostTheTenantThatHasThem) {
  Start(8192, 1);
  Submit(10, 1000);
  Replies light(600);
  Replies heavy(530);
  for (auto& reply : light) reply = Submit(2, 1, 1, "light");
  for (auto& reply : heavy) reply = Submit(8000, 1, 1, "heavy");
  EXPECT_EQ(fake->stats().background_waiting, 1130);
  fake->Step();
  EXPECT_EQ(Count(light, FinishReason::kQueueFull), 0);
  EXPECT_EQ(Count(heavy, FinishReason::kQueueFull), 6);
}

TEST_F(Admission, ExpectedGrowthIsLearntSoThatPreemptionBecomesRare) {
  Start(4096);
  const auto preemptions_in_a_wave = [&] {
    const int64_t before = fake->stats().preemptions;
    for (int i = 0; i < 40; ++i) Submit(50, 500);
    fake->RunAll();
    return fake->stats().preemptions - before;
  };
  EXPECT_GT(preemptions_in_a_wave(), 5);
  EXPECT_EQ(preemptions_in_a_wave(), 0);
}

TEST_F(Admission, ACachedPromptGoesBeforeAColdOne) {
  Start(4096, 1).Ask(Prompt(1, 500));
  const auto cold = Submit(500, 1);
  const auto warm = fake->Submit(Prompt(1, 500), 1);
  fake->Step();
  EXPECT_TRUE(warm->outcome);
  EXPECT_FALSE(cold->outcome);
}

TEST_F(Admission, TenantsTakeTurnsByTokens) {
  Start(4096, 1);
  Replies large(20);
  Replies small(20);
  for (auto& reply : large) reply = Submit(400, 1, 0, "large");
  for (auto& reply : small) reply = Submit(100, 1, 0, "small");
  for (int step = 0; step < 15; ++step) fake->Step();
  EXPECT_EQ(Count(large, FinishReason::kLength), 3);
  EXPECT_EQ(Count(small, FinishReason::kLength), 12);
}

TEST_F(Admission, SmallRequestsPassALargeOneOnlySoOftenOrSoLong) {
  for (const bool slow : {false, true}) {
    Start(1024).token_time = slow ? 10ms : 0ms;
    Submit(100, 30);
    fake->Step();
    const auto large = Submit(1000, 1);
    Replies small;
    for (int step = 0; step < 10'000 && !large->outcome; ++step) {
      if (step % 10 == 0) small.push_back(Submit(100, 30));
      fake->Step();
    }
    const int64_t passed = Count(small, FinishReason::kLength);
    EXPECT_TRUE(slow ? passed >= 3 && passed <= 6 : passed == 64) << passed;
  }
}

TEST_F(Admission, TheQueueHoldsWhatItSaysAndRefusesTheRest) {
  Start(1024, 1, {.max_waiting_requests = 4});
  Replies replies(20);
  for (auto& reply : replies) reply = Submit(10, 10);
  fake->Step();
  EXPECT_EQ(Count(replies, FinishReason::kQueueFull), 15);
  fake->RunAll();
  EXPECT_EQ(Count(Replies(replies.begin(), replies.begin() + 5), FinishReason::kLength), 5);
}

TEST_F(Admission, NoClassOrTenantCanFillTheQueueAgainstAnother) {
  Start(1024, 1, {.max_waiting_requests = 4});
  Submit(10, 100);
  Replies background(4);
  for (auto& reply : background) reply = Submit(10, 1, 1, "a");
  fake->Step();
  Replies flood(4);
  for (auto& reply : flood) reply = Submit(10, 1, 0, "a");
  fake->Step();
  const auto other = Submit(10, 1, 0, "b");
  fake->RunAll();
  EXPECT_EQ(Count(background, FinishReason::kQueueFull), 4);
  EXPECT_EQ(Count(flood, FinishReason::kQueueFull), 1);
  EXPECT_EQ(other->outcome->reason, FinishReason::kLength);
}

TEST_F(Admission, OnlyARequestThatWasNeverAdmittedTimesOut) {
  Start(1024, 1, {.max_queue_time = 100ms});
  const auto preempted = Submit(10, 10, 1);
  StepUntilStarted(*preempted);
  Submit(10, 500);
  const auto queued = Submit(10, 1);
  fake->RunAll();
  EXPECT_EQ(queued->outcome->reason, FinishReason::kQueueTimeout);
  EXPECT_EQ(preempted->outcome->reason, FinishReason::kLength);
  EXPECT_EQ(preempted->outcome->preemptions, 1);
}

TEST_F(Admission, FiftyMixedRequestsEndInAPoolOfLittleMoreThanOneOverASlowTier) {
  fake.emplace(EngineOptions{.kv_cache_bytes = BytesFor(480)},
               FakeTiers{.disk = std::make_shared<FakeStorage>()});
  fake->io().read_delay = fake->io().write_delay = 100ms;
  Replies replies;
  for (int i = 0; i < 50; ++i) {
    replies.push_back(i == 25 ? Submit(40, 440, 1) : Submit(40, 360, i % 3 - 1));
    fake->RunFor(300ms);
  }
  fake->RunAll();
  EXPECT_EQ(Count(replies, FinishReason::kLength), 50);
  EXPECT_EQ(replies[25]->tokens.size(), 440);
  EXPECT_GT(fake->stats().swaps, 0);
  for (const auto& reply : replies) EXPECT_LE(reply->outcome->preemptions, 5);
}

}  // namespace
}  // namespace kvkeep
