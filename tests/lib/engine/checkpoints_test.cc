// Where checkpoints of recurrent state are taken, and what later prompts gain by them.
#include <gmock/gmock.h>

#include "lib/engine/state_fixture.h"
#include "support/checked_decoders.h"

namespace kvkeep {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

using Checkpoints = StateTest;
INSTANTIATE_TEST_SUITE_P(Each, Checkpoints, kStateModels);

constexpr int32_t kSystemTokens = 2000;

std::vector<Token> AfterSystemPrompt(uint32_t question, int32_t tokens = 50) {
  std::vector<Token> prompt = Join(Prompt(0, kSystemTokens), Prompt(question, tokens));
  prompt[kSystemTokens] = static_cast<Token>(question);  // So that all part at this very token.
  return prompt;
}

TEST_P(Checkpoints, EachTurnOfAChatComputesOnlyWhatIsNew) {
  Start();
  std::vector<Token> chat = AfterSystemPrompt(1);
  int32_t computed_before = 0;  // All of the last turn but its last token.
  for (uint32_t turn = 0; turn < 5; ++turn) {
    const int64_t work_before = fake->stats().computed_tokens;
    const int32_t hit = computed_before / 16 * 16;
    EXPECT_EQ(Cached(chat, 70), hit);
    chat = WithReply(chat, 70);
    computed_before = std::ssize(chat) - 1;
    EXPECT_EQ(fake->stats().computed_tokens - work_before, computed_before - hit);
    chat = Join(chat, Prompt(turn + 2, 37));
  }
}

TEST_P(Checkpoints, ATurnThatDropsOldReasoningComputesFromTheLastReply) {
  // The generation prompt opens the reasoning, and the next turn has neither.
  const std::vector<Token> opening = {1, 2, 3, 4};
  Start();
  std::vector<Token> chat = AfterSystemPrompt(1, 46);  // A block ends within the first opening.
  int32_t reply_start = 0;
  for (uint32_t turn = 0; turn < 5; ++turn) {
    const auto end = static_cast<int32_t>(chat.size());
    const Outcome outcome = fake->Ask(
        {.prompt = Join(chat, opening), .max_tokens = 70, .resume_points = {kSystemTokens, end}});
    EXPECT_EQ(outcome.cached_tokens, reply_start / 16 * 16);
    reply_start = end;
    chat = Join(chat, Prompt(turn + 2, 61));
  }
}

TEST_P(Checkpoints, TheSamePromptAgainIsAFullHit) {
  Start();
  for (const int32_t tokens : {17, 32, 33, 1000}) {
    EXPECT_EQ(Cached(Prompt(tokens, tokens), 40), 0);
    EXPECT_EQ(Cached(Prompt(tokens, tokens), 40), (tokens - 1) / 16 * 16);
  }
}

TEST_P(Checkpoints, ForksAndBeamsComputeTheirPromptOnce) {
  for (const bool beams : {false, true}) {
    Start();
    Request request{.prompt = Prompt(1, 1000), .max_tokens = 40};
    const CheckedReplies replies = beams ? AddCheckedBeams(request, fake->executor(), 4, 1)
                                         : AddCheckedDecoders(request, fake->executor(), 4);
    ASSERT_TRUE(fake->engine().Submit(std::move(request)));
    fake->RunAll();
    EXPECT_EQ(fake->stats().computed_tokens, 1000 + 4 * 39);
    for (const auto& reply : replies) {
      EXPECT_EQ(reply->steps, 40);
      EXPECT_EQ(reply->wrong_logits, 0);
      EXPECT_EQ(Cached(reply->paths.front()), beams ? 992 : 1024);
    }
  }
}

TEST_P(Checkpoints, TheSecondChatOnASystemPromptHitsIt) {
  Start();
  for (const uint32_t user : {1, 2}) {
    const Outcome outcome = fake->Ask(
        {.prompt = AfterSystemPrompt(user), .max_tokens = 4, .resume_points = {kSystemTokens}});
    EXPECT_EQ(outcome.cached_tokens, user == 1 ? 0 : kSystemTokens);
  }
}

TEST_P(Checkpoints, TheThirdBarePromptHitsWhereTwoHaveParted) {
  Start();
  EXPECT_EQ(Cached(AfterSystemPrompt(1)), 0);
  EXPECT_LT(Cached(AfterSystemPrompt(2)), kSystemTokens);
  EXPECT_EQ(Cached(AfterSystemPrompt(3)), kSystemTokens);
}

TEST_P(Checkpoints, ACrowdComputesAColdSystemPromptOnce) {
  for (const bool marked : {true, false}) {
    for (const int32_t max_num_seqs : {64, 4, 1}) {
      SCOPED_TRACE(testing::Message() << "marked " << marked << ", at once " << max_num_seqs);
      Start({.max_num_seqs = max_num_seqs});
      std::vector<std::shared_ptr<Reply>> replies(16);
      for (uint32_t user = 0; user < 16; ++user) {
        replies[user] = fake->Submit({.prompt = AfterSystemPrompt(user + 1),
                                      .max_tokens = 8,
                                      .resume_points = std::vector(marked ? 1 : 0, kSystemTokens)});
      }
      fake->RunAll();
      EXPECT_EQ(fake->stats().computed_tokens, kSystemTokens + 16 * (50 + 7));
      for (uint32_t user = 0; user < 16; ++user) {
        EXPECT_EQ(replies[user]->tokens, fake->executor().Expected(AfterSystemPrompt(user + 1), 8));
      }
    }
  }
}

TEST_P(Checkpoints, SoDoesACrowdThatArrivesDuringThePrefill) {
  Start({.max_num_batched_tokens = 128});
  for (uint32_t user = 1; user <= 8; ++user) {
    fake->Submit(AfterSystemPrompt(user), 8);
    fake->Step();
  }
  fake->RunAll();
  EXPECT_EQ(fake->stats().computed_tokens, kSystemTokens + 8 * (50 + 7));
}

TEST_P(Checkpoints, AnEditLateInALongPromptKeepsMostOfIt) {
  Start();
  std::vector<Token> prompt = Prompt(1, 8000);
  Cached(prompt);
  EXPECT_LE(checkpoints(), 16);
  prompt[7000] = 0;
  EXPECT_THAT(Cached(prompt), testing::AllOf(testing::Ge(5000), testing::Le(7000)));
  prompt[7000] = 1;
  EXPECT_EQ(Cached(prompt), 6992);
}

TEST_P(Checkpoints, ARetryGoesOnFromACancelledPrefill) {
  Start({.max_num_batched_tokens = 100});
  const auto first = fake->Submit(Prompt(1, 2000), 4);
  while (fake->stats().computed_tokens < 1000) fake->Step();
  const int64_t computed = fake->stats().computed_tokens;
  fake->engine().Cancel(first->id);
  EXPECT_EQ(Cached(Prompt(1, 2000)), computed / 16 * 16);
}

TEST_P(Checkpoints, AReplyLeavesOneWhereverItStopsAndNoneOnTheWay) {
  for (const int32_t tokens : {13, 14, 28, 29, 30, 300}) {
    for (const bool cancelled : {false, true}) {
      Start();
      const auto reply = fake->Submit(Prompt(1, 100), cancelled ? 1000 : tokens);
      while (std::ssize(reply->tokens) < tokens) fake->Step();
      fake->engine().Cancel(reply->id);
      fake->RunAll();
      EXPECT_EQ(checkpoints(), 2) << tokens;  // With the prompt's.
      EXPECT_EQ(Cached(WithReply(Prompt(1, 100), tokens)), (99 + tokens) / 16 * 16) << tokens;
    }
  }
}

TEST_P(Checkpoints, NoneIsTakenWithCachingOff) {
  Start({.enable_prefix_caching = false});
  const auto reply = fake->Submit({.prompt = Prompt(1, 500), .resume_points = {100}});
  while (reply->tokens.size() < 40) fake->Step();
  EXPECT_EQ(fake->stats().steps, 40);
  EXPECT_EQ(fake->stats().held_bytes, Bytes(539, 1));
  EXPECT_EQ(fake->stats().cached_bytes, 0);
}

TEST_P(Checkpoints, AStepThatFailsLeavesNoStateButKeepsEarlierOnes) {
  // In place and at a block's end, in place within a block, and from a checkpoint to a new state.
  for (const size_t tokens : {12, 20, 13}) {
    Start();
    const auto reply = fake->Submit(Prompt(1, 100), 100);
    while (reply->tokens.size() < tokens) fake->Step();
    fake->executor().FailNextStep();
    fake->RunAll();
    ASSERT_EQ(reply->outcome->reason, FinishReason::kFailed);
    EXPECT_EQ(Cached(WithReply(Prompt(1, 100), 40)), tokens == 12 ? 96 : 112) << tokens;
  }
}

TEST_P(Checkpoints, ExplainSaysThatNoneWasTaken) {
  using enum MissReason;
  Start();
  Cached(Prompt(1, 200));
  const std::vector<Token> parted = Join(Prompt(1, 100), std::vector<Token>(60));
  EXPECT_THAT(fake->Explain({.prompt = parted}).misses,
              ElementsAre(Miss{kNoCheckpoint, 0, 96}, Miss{kDiverged, 96, 64, 100}));
  EXPECT_EQ(Cached(parted), 0);
  EXPECT_EQ(fake->stats().missed_tokens.at(kNoCheckpoint), 96);
  EXPECT_THAT(fake->Explain({.prompt = Prompt(1, 200)}).misses,
              ElementsAre(Miss{kPartialBlock, 192, 8}));
}

TEST_P(Checkpoints, AWindowAndABudgetAreRefusedByName) {
  Start();
  for (const auto& [name, bound] : {std::pair{"window", ContextBound{.window_tokens = 64}},
                                    std::pair{"budget", ContextBound{.budget_tokens = 256}}}) {
    Request request{.prompt = Prompt(1, 100), .context_bound = bound};
    AddCheckedDecoders(request, fake->executor(), 1);
    const EngineOptions options{.kv_cache_bytes = Bytes(1024, 4), .context_bound = bound};
    for (const Error& error : {fake->engine().Submit(std::move(request)).error(),
                               Engine::Create(fake->executor(), options).error()}) {
      EXPECT_EQ(error.code, ErrorCode::kUnsupported);
      EXPECT_THAT(error.message, testing::AllOf(HasSubstr(name), HasSubstr("recurrent")));
    }
    EXPECT_EQ(fake->engine().max_model_len(bound), 0);
  }
  EXPECT_EQ(fake->Ask({.prompt = Prompt(1, 100), .max_tokens = 4, .context_bound = ContextBound()})
                .reason,
            FinishReason::kLength);
}

}  // namespace
}  // namespace kvkeep
