// The scores of a prompt's tokens are a cold run's, whatever is cached and however steps are cut.
#include <gtest/gtest.h>

#include <chrono>
#include <memory>
#include <utility>
#include <vector>

#include "support/checked_scorer.h"
#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

std::shared_ptr<CheckedScorer> AddScorer(Request& request) {
  auto scorer = std::make_shared<CheckedScorer>();
  request.prompt_scorer = scorer;
  request.max_tokens = 2;
  return scorer;
}

// Requires the right scores and the right reply. Returns the hit.
int32_t HitWhenScored(FakeEngine& fake, Request request, const char* scorer_id = "") {
  const auto scorer = AddScorer(request);
  scorer->name = scorer_id;
  const std::vector<float> expected = CheckedScorer::Expected(fake.executor(), request.prompt);
  const int32_t hit = fake.Ask(std::move(request)).cached_tokens;
  EXPECT_EQ(scorer->scores, expected);
  return hit;
}

TEST(ScoredPrompts, AScoredPrefixHitsAndAnUnscoredOneIsComputedAgain) {
  for (const Layout& layout : {FakeLayout(), HybridFakeLayout(), RecurrentFakeLayout()}) {
    FakeEngine fake({.kv_cache_bytes = 1 << 20}, {}, FakeExecutor(layout));
    const std::vector<Token> context = Prompt(1, 100);
    fake.Ask(Join(context, {1}));
    EXPECT_EQ(HitWhenScored(fake, {.prompt = Join(context, {2})}), 0);
    EXPECT_EQ(fake.stats().missed_tokens.at(MissReason::kNotScored), 96);
    EXPECT_EQ(HitWhenScored(fake, {.prompt = Join(context, {3})}), 96);
    EXPECT_EQ(HitWhenScored(fake, {.prompt = Join(context, {3})}, "another scorer"), 0);
  }
}

TEST(ScoredPrompts, AHitStopsShortOfATokenThatWasNeverScored) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048)});
  EXPECT_EQ(HitWhenScored(fake, {.prompt = {1}}), 0);
  EXPECT_EQ(HitWhenScored(fake, {.prompt = Join(Prompt(1, 64), {1})}), 0);
  EXPECT_EQ(HitWhenScored(fake, {.prompt = Join(Prompt(1, 64), {2})}), 48);
  EXPECT_EQ(HitWhenScored(fake, {.prompt = Join(Prompt(1, 64), {1})}), 64);
}

TEST(ScoredPrompts, ChoicesThatComeTogetherComputeTheirContextOnce) {
  for (const Layout& layout : {FakeLayout(), HybridFakeLayout()}) {
    FakeEngine fake({.kv_cache_bytes = 1 << 20}, {}, FakeExecutor(layout));
    std::vector<std::shared_ptr<CheckedScorer>> scorers;
    for (Token choice = 0; choice < 4; ++choice) {
      Request request{.prompt = Join(Prompt(1, 200), {choice})};
      scorers.push_back(AddScorer(request));
      fake.Submit(std::move(request));
    }
    fake.RunAll();
    EXPECT_EQ(fake.stats().prefix_cache_hits, 3 * 192);
    for (Token choice = 0; choice < 4; ++choice) {
      EXPECT_EQ(scorers[choice]->scores,
                CheckedScorer::Expected(fake.executor(), Join(Prompt(1, 200), {choice})));
    }
  }
}

TEST(ScoredPrompts, AStepHasNoMoreRowsThanTheExecutorOrTheVocabularyAllows) {
  struct Case {
    int32_t max_logit_rows, vocab_size, rows;
  };
  for (const Case& given : {Case{1, 1000, 1}, {4096, 1 << 18, 32}}) {
    FakeExecutor executor;
    executor.mutable_info().max_logit_rows = given.max_logit_rows;
    executor.mutable_info().vocab_size = given.vocab_size;
    FakeEngine fake({.kv_cache_bytes = BytesFor(2048)}, {}, executor);
    Request first{.prompt = Prompt(1, 100)};
    Request second{.prompt = Prompt(2, 100)};
    const auto one = AddScorer(first);
    const auto other = AddScorer(second);
    fake.Submit(std::move(first));
    fake.Submit(std::move(second));
    const auto unscored = fake.Submit(Prompt(3, 300), 1);
    fake.Step();
    EXPECT_EQ(one->rows + other->rows, given.rows);
    EXPECT_TRUE(unscored->outcome) << "it does not wait for them";
    fake.RunAll();
    EXPECT_EQ(one->scores, CheckedScorer::Expected(executor, Prompt(1, 100)));
    EXPECT_EQ(other->scores, CheckedScorer::Expected(executor, Prompt(2, 100)));
  }
}

TEST(ScoredPrompts, ScoresAreKeptApartAndForgottenAsBlocksAre) {
  using std::chrono::seconds;
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048), .cache_ttl = seconds(2)});
  const auto rows_seen = [&](const char* tenant, const char* salt = "") {
    Request request{.prompt = Prompt(1, 65), .tenant = tenant, .cache_salt = salt};
    const auto scorer = AddScorer(request);
    fake.Ask(std::move(request));
    return scorer->rows;
  };
  EXPECT_EQ(rows_seen("a"), 64);
  EXPECT_EQ(rows_seen("b"), 64);
  EXPECT_EQ(rows_seen("a", "salt"), 64);
  EXPECT_EQ(rows_seen("a"), 0);
  fake.Erase("a");
  EXPECT_EQ(rows_seen("a"), 64);
  EXPECT_EQ(rows_seen("b"), 0);
  fake.engine().ResetPrefixCache([] {});
  EXPECT_EQ(rows_seen("b"), 64);
  EXPECT_EQ(rows_seen("b"), 0);
  fake.io().now += seconds(3);
  EXPECT_EQ(rows_seen("b"), 64);
}

}  // namespace
}  // namespace kvkeep
