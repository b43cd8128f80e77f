// Speculative decoding changes how many steps a reply takes, and nothing else.
#include <gtest/gtest.h>

#include <numeric>
#include <utility>

#include "support/checked_decoders.h"
#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

constexpr int32_t kCopiedTokens = 60;
constexpr int32_t kNoLapses = 1 << 20;

int64_t Drafted(const FakeEngine& fake) {
  const DraftStats stats = fake.stats().drafts;
  return std::reduce(stats.drafted_tokens.begin(), stats.drafted_tokens.end());
}

int64_t Accepted(const FakeEngine& fake) {
  const DraftStats stats = fake.stats().drafts;
  return std::reduce(stats.accepted_tokens.begin(), stats.accepted_tokens.end());
}

// Its replies copy its prompt, over and over.
CheckedReplies SubmitCopiers(FakeEngine& fake, Request request, int32_t lapse_odds = kNoLapses,
                             int32_t count = 1) {
  if (request.prompt.empty()) request.prompt = Prompt(1, kCopiedTokens);
  const CheckedReplies replies = AddCheckedDecoders(request, fake.executor(), count);
  for (const auto& reply : replies) {
    reply->period = std::min<int32_t>(kCopiedTokens, request.prompt.size());
    reply->lapse_odds = lapse_odds;
  }
  EXPECT_TRUE(fake.engine().Submit(std::move(request)));
  return replies;
}

std::shared_ptr<CheckedReply> Copy(FakeEngine& fake, Request request) {
  const auto reply = SubmitCopiers(fake, std::move(request)).front();
  fake.RunAll();
  EXPECT_EQ(reply->wrong_logits, 0);
  return reply;
}

int32_t RowsOfLastStep(FakeEngine& fake) {
  int32_t rows = 0;
  for (const FakeExecutor::Work& work : fake.executor().last_step()) rows += work.tokens;
  return rows;
}

// Two forks that lapse, of which one stops by itself and one is slow to choose.
void ExpectNoTraceOfDrafts(const Layout& layout, const ContextBound& bound) {
  const auto run = [&](int32_t draft_tokens) {
    FakeEngine fake({.kv_cache_bytes = BytesFor(2048, layout),
                     .report_block_ids = true,
                     .num_speculative_tokens = draft_tokens},
                    {}, FakeExecutor(layout));
    const CheckedReplies replies =
        SubmitCopiers(fake, {.max_tokens = 90, .context_bound = bound}, /*lapse_odds=*/12, 2);
    replies[0]->stop_at_step = 77;
    replies[1]->deferrals = 1;
    while (fake.Step()) {
      EXPECT_LT(fake.stats().unfilled_bytes, 2 * layout.RowBytes());
    }
    EXPECT_EQ(Accepted(fake) > 20, draft_tokens > 0);
    EXPECT_EQ(Drafted(fake) > Accepted(fake), draft_tokens > 0);
    std::vector<std::vector<int64_t>> seen;
    for (const auto& reply : replies) {
      EXPECT_EQ(reply->wrong_logits, 0);
      const Outcome& outcome = reply->outcome.value();
      seen.emplace_back(reply->paths[0].begin(), reply->paths[0].end());
      seen.push_back({static_cast<int64_t>(outcome.reason), outcome.completion_tokens,
                      outcome.dropped_tokens.value_or(-1), std::ssize(outcome.block_ids)});
    }
    const EngineStats stats = fake.stats();
    seen.push_back(
        {stats.generated_tokens, stats.computed_tokens, stats.cached_bytes, stats.held_bytes});
    // Every block that the reply left is a hit, and holds what a cold run computes.
    seen.push_back(
        {fake.Ask({.prompt = replies[1]->paths[0], .max_tokens = 4, .context_bound = bound})
             .cached_tokens});
    EXPECT_EQ(seen.back().front(), 144);
    return seen;
  };
  EXPECT_EQ(run(15), run(0));
}

TEST(Drafts, LeaveNoTraceInRepliesCountsOrTheCache) {
  using enum AttentionSpan::Kind;
  ExpectNoTraceOfDrafts(FakeLayout(), {});
  ExpectNoTraceOfDrafts(QuantisedFakeLayout({{}, {kSliding, 5}, {kChunked, 24}}), {});
  ExpectNoTraceOfDrafts(FakeLayout(), {.window_tokens = 20, .sink_tokens = 4});
  ExpectNoTraceOfDrafts(FakeLayout(), {.window_tokens = 16, .sink_tokens = 4, .budget_tokens = 64});
}

TEST(Drafts, ACopyTakesFewStepsAndFreshTextSpendsFewRows) {
  FakeEngine copier({.kv_cache_bytes = BytesFor(1024)});
  EXPECT_EQ(Copy(copier, {.max_tokens = 200})->steps, 200);
  EXPECT_LT(copier.stats().steps, 30);
  EXPECT_EQ(Accepted(copier), 200 - copier.stats().steps);

  FakeEngine writer({.kv_cache_bytes = BytesFor(1024)});
  writer.Ask(Prompt(1, 500), 200);
  EXPECT_LT(Drafted(writer), 4);
}

TEST(Drafts, NeverDrawOnAnotherRequestsText) {
  FakeExecutor model;
  const std::vector<Token> prompt = Prompt(1, 20);
  const std::vector<Token> text = Join(prompt, model.Expected(prompt, 40));
  FakeEngine fake({.kv_cache_bytes = BytesFor(1024)});
  fake.Submit(text, 60);  // It runs beside the next, whose whole reply is in its prompt.
  fake.Ask(prompt, 40);
  EXPECT_EQ(Accepted(fake), 0);
  Copy(fake, {.prompt = text, .max_tokens = 40});
  EXPECT_GT(Accepted(fake), 20);
}

TEST(Drafts, AreOffForAnExecutorOfOneRowAndForRecurrentState) {
  FakeExecutor one_row;
  one_row.mutable_info().max_logit_rows = ModelInfo{.layout = FakeLayout()}.max_logit_rows;
  for (const FakeExecutor& executor : {one_row, FakeExecutor(HybridFakeLayout())}) {
    FakeEngine fake({.kv_cache_bytes = 1 << 20}, {}, executor);
    EXPECT_EQ(fake.engine().options().num_speculative_tokens, 0);
    Copy(fake, {.max_tokens = 40});
    EXPECT_GE(fake.stats().steps, 40);
  }
  EXPECT_EQ(Engine::Create(one_row, {.kv_cache_bytes = 1 << 20, .num_speculative_tokens = -1})
                .error()
                .field,
            "num_speculative_tokens");
}

// The reply copies a part of its prompt, and stops just before the token that a draft would add.
TEST(Drafts, AFaultFailsARequestOnlyIfItsOwnTokenCausedIt) {
  std::vector<Token> prompt = Prompt(1, kCopiedTokens);
  constexpr Token kHarmful = 7;
  prompt[30] = kHarmful;
  for (const int32_t stop_at_step : {30, 0}) {
    FakeEngine fake({.kv_cache_bytes = BytesFor(1024)});
    const auto reply = SubmitCopiers(fake, {.prompt = prompt, .max_tokens = 50}).front();
    reply->stop_at_step = stop_at_step;
    fake.Step();
    fake.executor().set_overflowing_token(kHarmful);
    bool met = false;
    while (fake.Step()) {
      const FakeExecutor::Work work = fake.executor().last_step().front();
      met = met || (work.tokens > 1 && work.first_position + work.tokens > kCopiedTokens + 30);
    }
    EXPECT_TRUE(met);
    EXPECT_EQ(reply->wrong_logits, 0);
    EXPECT_EQ(reply->outcome->reason,
              stop_at_step > 0 ? FinishReason::kStop : FinishReason::kFailed);
    EXPECT_EQ(reply->steps, stop_at_step > 0 ? 30 : 31);
  }
}

TEST(Drafts, AStepThatFailsRunsAgainWithoutThem) {
  for (const int failures : {1, 2}) {
    FakeEngine fake({.kv_cache_bytes = BytesFor(1024)});
    const auto reply = SubmitCopiers(fake, {.max_tokens = 90}).front();
    while (Accepted(fake) == 0) fake.Step();
    for (int failure = 0; failure < failures; ++failure) {
      fake.executor().FailNextStep();
      fake.Step();
      EXPECT_EQ(RowsOfLastStep(fake) > 1, failure == 0);
    }
    fake.RunAll();
    EXPECT_EQ(reply->outcome->reason,
              failures == 1 ? FinishReason::kLength : FinishReason::kFailed);
  }
}

// Both replies end in the pool's last two blocks, where their drafts would go on into further ones.
TEST(Drafts, PreemptNobody) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2 * 128)});
  CheckedReplies replies;
  for (const uint32_t seed : {1, 2}) {
    replies.push_back(SubmitCopiers(fake, {.prompt = Prompt(seed, kCopiedTokens)}).front());
    replies.back()->stop_at_step = 128 - kCopiedTokens;
  }
  fake.Step();
  EXPECT_EQ(fake.stats().requests_running, 2);
  fake.RunAll();
  EXPECT_GT(Accepted(fake), 50);
  EXPECT_EQ(fake.stats().preemptions, 0);
  for (const auto& reply : replies) EXPECT_EQ(reply->outcome->reason, FinishReason::kStop);
}

// The reply ends in the last block that is not retained.
TEST(Drafts, EvictNoRetainedBlock) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(64 + 128)});
  fake.Ask({.prompt = Prompt(2, 64), .max_tokens = 1, .retention = {std::chrono::hours(1)}});
  SubmitCopiers(fake, {}).front()->stop_at_step = 128 - kCopiedTokens;
  fake.RunAll();
  EXPECT_GT(Accepted(fake), 30);
  EXPECT_EQ(fake.stats().retained_bytes, BytesFor(64));
}

TEST(Drafts, GiveWayToPromptsToInteractiveWorkAndToTheStepsLimit) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(8192), .max_num_batched_tokens = 8});
  SubmitCopiers(fake, {.max_tokens = 2000, .priority = 1});
  for (int step = 0; step < 30; ++step) fake.Step();
  EXPECT_EQ(RowsOfLastStep(fake), 8);

  const int64_t drafts = fake.stats().drafts.drafts;
  for (const auto& [priority, max_tokens] : {std::pair(1, 1), std::pair(0, 10)}) {
    const auto other = fake.Submit(
        {.prompt = Prompt(2 + priority, 28), .max_tokens = max_tokens, .priority = priority});
    while (!other->outcome) fake.Step();
  }
  EXPECT_EQ(fake.stats().drafts.drafts, drafts);
  fake.Step();
  EXPECT_EQ(RowsOfLastStep(fake), 8);
}

}  // namespace
}  // namespace kvkeep
