// Comparison and retrieval, on a model whose losses are known.
#include <gmock/gmock.h>

#include <cmath>
#include <memory>
#include <vector>

#include "server/quality/compare.h"
#include "server/quality/pass.h"
#include "server/quality/retrieval.h"
#include "server/quality/toy_model.h"

namespace kvkeep::quality {
namespace {

void Ignore(std::string_view /*place*/) {}

TEST(SplitChunkTest, ScoresThePositionsThatLlamaPerplexityDoes) {
  for (const int32_t tokens : {4, 97, 1024}) {
    int32_t next = 0;
    for (const Stretch stretch : SplitChunk(tokens, 48)) {
      EXPECT_EQ(stretch.begin, next);
      EXPECT_THAT(stretch.end - stretch.begin, testing::AllOf(testing::Gt(0), testing::Le(48)));
      EXPECT_EQ(stretch.scored, stretch.begin >= tokens / 2);
      EXPECT_EQ(stretch.scored, stretch.end > tokens / 2);
      next = stretch.end;
    }
    EXPECT_EQ(next, tokens - 1);
  }
}

TEST(TextTest, EveryChunkBeginsWithBosIfTheTextDoes) {
  EXPECT_THAT((Text{{1, 5, 6, 7}, true}.Chunk(1, 2)), testing::ElementsAre(1, 7));
  EXPECT_THAT((Text{{1, 5, 6, 7}, false}.Chunk(1, 2)), testing::ElementsAre(6, 7));
}

TEST(CompareTest, GivesEachExecutorsLossAgainstTheFirst) {
  std::vector<std::unique_ptr<Executor>> models;
  models.push_back(std::make_unique<ToyModel>(ToyModel::Options{}));
  models.push_back(
      std::make_unique<ToyModel>(ToyModel::Options{.formats = {*ParseKvFormat("int4")}}));
  models.push_back(std::make_unique<ToyModel>(ToyModel::Options{.window = 30}));
  const std::vector<Loss> losses = Compare(models, PeriodicText(700), {3, 201}, Ignore).value();

  const double right = std::exp(ToyModel::kConfidence);
  const double total = right + ToyModel::kVocabSize - 1;
  const double lossy_total = total - 1 + std::exp(ToyModel::kLayers);
  EXPECT_EQ(losses[0].positions(), 3 * 100);
  EXPECT_EQ(losses[0].kl(), 0);
  EXPECT_NEAR(losses[0].perplexity(), total / right, 1e-6);
  EXPECT_NEAR(losses[1].kl(), std::log(lossy_total / total) - ToyModel::kLayers / total, 1e-6);
  EXPECT_NEAR(losses[1].perplexity(), lossy_total / right, 1e-6);
  EXPECT_EQ(losses[1].top_token_agreement(), 1);
  EXPECT_NEAR(losses[2].perplexity(), ToyModel::kVocabSize, 1e-3);
  EXPECT_EQ(losses[2].top_token_agreement(), 0);
}

TEST(RetrievalTest, FindsTheFactsThatTheModelCanStillSee) {
  const Haystack haystack = MakeHaystack(PeriodicText(300), 4000, ByteTokens).value();
  EXPECT_GT(haystack.tokens.size(), 3900);
  ToyModel whole({});
  const Retrieval all = Retrieve(whole, haystack, Ignore).value();
  EXPECT_EQ(all.facts, 16);
  EXPECT_EQ(all.found, 16);
  EXPECT_NEAR(all.probability, std::pow(1 + 127 / std::exp(ToyModel::kConfidence), -6), 1e-6);

  ToyModel half({.window = 2000});
  const Retrieval some = Retrieve(half, haystack, Ignore).value();
  EXPECT_EQ(some.found, 8);
  EXPECT_NEAR(some.probability, all.probability / 2, 1e-6);
}

TEST(RetrievalTest, AShortContextGetsFewerFacts) {
  EXPECT_EQ(MakeHaystack(PeriodicText(300), 256, ByteTokens).value().questions.size(), 2);
  EXPECT_FALSE(MakeHaystack(PeriodicText(300), 64, ByteTokens));
}

}  // namespace
}  // namespace kvkeep::quality
