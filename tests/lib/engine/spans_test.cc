// Layers that see only recent tokens: what they hold, and where they still hit.
#include <gtest/gtest.h>

#include <vector>

#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

constexpr int32_t kSpanTokens = 256;

// As in Gemma 3, five layers in six have the span. No block has padding.
FakeExecutor FiveInSix(AttentionSpan::Kind kind) {
  const AttentionSpan span{kind, kSpanTokens};
  return FakeExecutor(FakeLayout({span, span, span, span, span, {}}, 16, 256));
}

class ShortSpan : public testing::TestWithParam<AttentionSpan::Kind> {
 protected:
  static constexpr int32_t kPoolTokens = 3072;  // In every layer.

  // The cached tokens of a chat whose turns end at `resume_points`.
  int32_t Cached(const std::vector<Token>& prompt, const std::vector<int32_t>& resume_points,
                 int32_t max_tokens = 4) {
    return fake.Ask({.prompt = prompt, .max_tokens = max_tokens, .resume_points = resume_points})
        .cached_tokens;
  }

  FakeExecutor model = FiveInSix(GetParam());
  FakeEngine fake{
      {.kv_cache_bytes = BytesFor(kPoolTokens, model.info().layout), .max_num_batched_tokens = 64},
      {},
      model};
  const std::vector<Token> system = Prompt(1, 1400);
};
INSTANTIATE_TEST_SUITE_P(Kinds, ShortSpan,
                         testing::Values(AttentionSpan::Kind::kSliding,
                                         AttentionSpan::Kind::kChunked));

TEST_P(ShortSpan, HoldsWithinATenthOfTheIdealWhileDecodingAt16Spans) {
  const auto reply = fake.Submit(Prompt(1, 16 * kSpanTokens), 300);
  while (fake.Step() && !reply->outcome) {
    if (reply->tokens.empty()) continue;
    const int64_t tokens = int64_t{16} * kSpanTokens + std::ssize(reply->tokens);
    EXPECT_LE(fake.stats().held_bytes, 1.1 * 256 * (tokens + int64_t{5} * kSpanTokens));
  }
  EXPECT_EQ(reply->tokens.size(), 300);
}

TEST_P(ShortSpan, HitsAtEachResumePointOfAChatTwiceThePoolsSize) {
  const std::vector<Token> history = Join(system, Prompt(2, 3600));
  const std::vector<Token> chat = Join(history, Prompt(3, 700));
  EXPECT_EQ(Cached(chat, {1400, 5000}, 600), 0);
  EXPECT_EQ(Cached(chat, {1400, 5000}), 5696);
  EXPECT_EQ(Cached(Join(history, Prompt(4, 100)), {1400, 5000}), 4992);
  EXPECT_EQ(Cached(Join(system, Prompt(5, 100)), {1400}), 1392);
}

TEST_P(ShortSpan, ASystemPromptLastsAsLongAsAChatThatHasIt) {
  std::vector<Token> chat = system;
  for (int turn = 0; turn < 20; ++turn) {
    chat = Join(chat, Prompt(10 + turn, 240));
    Cached(chat, {1400});
  }
  EXPECT_EQ(Cached(Join(system, Prompt(5, 100)), {1400}), 1392);
}

TEST_P(ShortSpan, LearnsWherePromptsPartWithoutBeingTold) {
  const std::vector<Token> shared = Prompt(1, 2200);
  Cached(Join(shared, Prompt(2, 2800)), {});
  EXPECT_LT(Cached(Join(shared, Prompt(3, 2800)), {}), 2192);
  EXPECT_EQ(Cached(Join(shared, Prompt(4, 2800)), {}), 2192);
}

}  // namespace
}  // namespace kvkeep
