#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "lib/schedule/draft_planner.h"
#include "lib/schedule/ngram_drafter.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

constexpr int32_t kLongestText = 1 << 20;

// Reads the prompt, and then the reply a token at a time.
NgramDrafter DrafterAfter(std::span<const Token> tokens, size_t prompt_tokens) {
  NgramDrafter drafter;
  for (size_t size = prompt_tokens; size <= tokens.size(); ++size) {
    drafter.Read(tokens.first(size), kLongestText);
  }
  return drafter;
}

std::vector<Token> GuessesAfter(const std::vector<Token>& tokens, size_t prompt_tokens,
                                int32_t count) {
  NgramDrafter drafter = DrafterAfter(tokens, prompt_tokens);
  if (drafter.Chance(0) == 0) return {};
  const std::span<const Token> draft = drafter.Draft(tokens, count);
  return {draft.begin(), draft.end()};
}

TEST(NgramDrafter, GoesOnAsTheLongestMatchDidAndElseAsTheLatest) {
  for (const size_t prompt_tokens : {1, 6, 9}) {
    EXPECT_EQ(GuessesAfter({1, 2, 3, 4, 5, 3, 6, 7, 1, 2, 3}, prompt_tokens, 2),
              (std::vector<Token>{4, 5}));
    EXPECT_EQ(GuessesAfter({1, 2, 3, 4, 5, 3, 6, 7, 8, 9, 3}, prompt_tokens, 2),
              (std::vector<Token>{6, 7}));
    EXPECT_EQ(GuessesAfter({1, 2, 3, 4, 5, 3, 6, 7, 8, 9, 0}, prompt_tokens, 2),
              std::vector<Token>());
  }
}

TEST(NgramDrafter, RepeatsAPatternThatIsShorterThanTheDraft) {
  EXPECT_EQ(GuessesAfter({9, 1, 2, 1}, 2, 5), (std::vector<Token>{2, 1, 2, 1, 2}));
}

TEST(NgramDrafter, IndexesALongPromptOverSeveralReadsFromItsEnd) {
  std::vector<Token> text(20'000);
  std::iota(text.begin(), text.end(), 0);
  for (const Token first : {100, 19'000}) {
    const std::vector<Token> tokens = Join(text, {first, first + 1, first + 2});
    NgramDrafter drafter;
    int32_t reads = 0;
    for (; drafter.Chance(0) == 0 && reads < 10; ++reads) drafter.Read(tokens, kLongestText);
    EXPECT_EQ(reads, first == 100 ? 5 : 1);
    EXPECT_EQ(drafter.Draft(tokens, 1).front(), first + 3);
  }
}

TEST(NgramDrafter, LosesConfidenceInMatchesThatMislead) {
  std::vector<Token> tokens;
  for (Token fresh = 10; fresh < 40; ++fresh) tokens = Join(tokens, {fresh, 1, 2, 3, 4});
  EXPECT_LT(DrafterAfter(tokens, 1).Chance(0), 0.5);
  EXPECT_GE(DrafterAfter(tokens, tokens.size()).Chance(0), 0.5);  // It has seen no guess fail.
}

class DraftPlannerTest : public testing::Test {
 protected:
  // What the first of `count` offers gets, in a step of `rows`.
  int32_t Granted(const NgramDrafter& drafter, int32_t count, int32_t rows) const {
    std::vector<DraftPlanner::Offer> offers(count, {&drafter, 15});
    planner.Share(offers, rows, 512);
    return offers.front().tokens;
  }

  void Observe(double row_cost) {
    for (int32_t step = 0; step < 400; ++step) {
      const int32_t draft_rows = step % 3 * 2;
      planner.ObserveStep(1, draft_rows, Seconds(0.01 * (1 + row_cost * draft_rows)));
    }
  }

  const NgramDrafter sure = DrafterAfter(std::vector<Token>(200, 1), 1);
  const NgramDrafter unsure = DrafterAfter(std::vector<Token>{1, 2, 3, 4, 1, 2, 3}, 7);
  DraftPlanner planner;
};

TEST_F(DraftPlannerTest, DraftsShortenAsTheBatchGrows) {
  EXPECT_EQ(Granted(unsure, 1, 1), 1);
  EXPECT_EQ(Granted(unsure, 32, 32), 0);
  EXPECT_EQ(Granted(sure, 1, 1), 15);
  EXPECT_EQ(Granted(sure, 1, 2), 4);  // The other reply waits for these rows too.
  EXPECT_EQ(Granted(sure, 1, 32), 1);
}

TEST_F(DraftPlannerTest, LearnsWhatARowCosts) {
  Observe(0.6);
  EXPECT_NEAR(planner.RowCost(1), 0.6, 0.01);
  EXPECT_EQ(Granted(unsure, 1, 1), 0);
  EXPECT_GT(Granted(sure, 1, 1), 4);
  Observe(0.05);
  EXPECT_NEAR(planner.RowCost(1), 0.05, 0.01);
  EXPECT_EQ(planner.RowCost(32), DraftPlanner().RowCost(32));  // Arithmetic bounds such a step.
  EXPECT_EQ(Granted(unsure, 1, 1), 1);
}

}  // namespace
}  // namespace kvkeep
