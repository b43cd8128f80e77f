// A request whose KV or logits are not numbers fails alone, and its step leaves nothing behind.
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "lib/engine/loop.h"
#include "support/every_tier.h"

namespace kvkeep {
namespace {

constexpr Token kBadToken = 999;

std::vector<Token> Ascending(Token first, int32_t count) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

class OverflowTest : public TierTest {
 protected:
  // Runs a prompt that ends in kBadToken between two sound ones, in one step. Returns its error.
  std::string FailBetweenOthers() {
    std::vector<Token> prompt = Ascending(200, 100);
    prompt.back() = kBadToken;
    const auto before = fake->Submit(Ascending(0, 100), 1);
    const auto failed = fake->Submit(prompt, 1);
    const auto after = fake->Submit(Ascending(400, 100), 1);
    while (fake->executor().last_step().empty()) fake->Step();
    EXPECT_EQ(fake->executor().last_step().size(), 3);
    fake->RunFor(std::chrono::seconds(1));
    EXPECT_EQ(before->tokens, fake->executor().Expected(Ascending(0, 100), 1));
    EXPECT_EQ(after->tokens, fake->executor().Expected(Ascending(400, 100), 1));
    EXPECT_EQ(failed->outcome->reason, FinishReason::kFailed);
    EXPECT_THAT(failed->tokens, testing::IsEmpty());
    EXPECT_EQ(fake->stats().held_bytes, 0);

    fake->Ask(Ascending(500, 490), 1);  // This pushes the others out of the pool.
    const Outcome restored = fake->Ask(Ascending(0, 100), 1);
    EXPECT_EQ(restored.cached_tokens, 96);
    EXPECT_TRUE(restored.restored_tokens.contains(GetParam()));
    EXPECT_EQ(fake->Ask(Ascending(200, 100), 1).cached_tokens, 0);
    return failed->outcome->error;
  }
};

TEST_P(OverflowTest, KvThatOverflowsFailsItsRequestAloneAndIsNotCached) {
  Start(512).executor().set_overflowing_token(kBadToken);
  EXPECT_EQ(FailBetweenOthers(), "planned overflow");
}

TEST_P(OverflowTest, SoDoesANanAmongItsLogits) {
  Start(512).executor().set_nan_logit(kBadToken, 7);
  EXPECT_EQ(FailBetweenOthers(), "its logits are NaN");
}

INSTANTIATE_TEST_SUITE_P(Tiers, OverflowTest, kEveryTier);

TEST(Overflow, InALaterStepLeavesOnlyTheStepsBeforeItCached) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(512), .max_num_batched_tokens = 64});
  std::vector<Token> prompt = Ascending(0, 200);
  prompt[100] = kBadToken;
  fake.executor().set_overflowing_token(kBadToken);
  const auto failed = fake.Submit(prompt, 1);
  fake.RunAll();
  EXPECT_EQ(failed->outcome->reason, FinishReason::kFailed);
  fake.executor().set_overflowing_token(-1);
  EXPECT_EQ(fake.Ask(prompt).cached_tokens, 64);
}

TEST(Overflow, ANanIsFoundAtEveryPlaceAndAnInfinityIsNone) {
  std::vector<float> logits(600, -INFINITY);
  logits[3] = INFINITY;
  EXPECT_FALSE(HasNan(logits));
  for (float& logit : logits) {
    logit = NAN;
    ASSERT_TRUE(HasNan(logits));
    logit = 0;
  }
}

}  // namespace
}  // namespace kvkeep
