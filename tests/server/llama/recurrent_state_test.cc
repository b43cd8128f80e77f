// The executor's side of recurrent state, with no engine: what it reads, writes and refuses.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <deque>
#include <random>

#include "server/llama/scratch_sequence.h"
#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::byte> StateOf(const ScratchSequence& sequence) {
  return {sequence.state().begin(), sequence.state().end()};
}

class RecurrentStateTest : public ModelTest {
 protected:
  std::unique_ptr<Executor> ExecutorOn(int32_t threads) const {
    ExecutorOptions options = kRoomyOptions;
    options.threads = threads;
    return Must(model->CreateExecutor(options));
  }
};

// Sequences join and leave in any order, with chunks that are shorter and longer than a
// convolution. Steps often have the shape of the one before, so libllama runs its graph again for
// other rows.
TEST_P(RecurrentStateTest, AnyMixOfSequencesGivesEachTheBitsThatItGetsAlone) {
  constexpr int32_t kSequences = 5;
  constexpr int32_t kTokens = 40;
  const auto alone = ExecutorOn(1);
  const auto mixed = ExecutorOn(2);
  struct Progress {
    ScratchSequence sequence;
    std::vector<Logits> logits;  // [token]
    std::vector<std::byte> state;
    int32_t computed = 0;
  };
  std::deque<Progress> all;
  std::vector<Progress*> running;
  for (int32_t index = 0; index < kSequences; ++index) {
    const std::vector<Token> tokens = SomeTokens(kTokens, index);
    Progress& one =
        all.emplace_back(ScratchSequence(alone->info().layout, tokens),
                         RunInChunks(*alone, tokens, kTokens, /*after_each_token=*/true));
    Must(alone->Execute(std::array{one.sequence.Chunk(0, kTokens)}));
    one.state = StateOf(one.sequence);  // It stays in the pages, where position 0 must ignore it.
    running.push_back(&one);
  }

  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  while (!running.empty()) {
    std::ranges::shuffle(running, random);
    const bool decodes = random() % 3 != 0;
    std::vector<StepSequence> step;
    std::vector<Logits> expected;
    for (Progress* one : std::span(running).first(std::min<size_t>(running.size(), 3))) {
      const int32_t end =
          std::min<int32_t>(one->computed + 1 + (decodes ? 0 : random() % 7), kTokens);
      step.push_back(one->sequence.Chunk(std::exchange(one->computed, end), end));
      step.back().wants_logits = decodes || random() % 2 == 0;
      if (step.back().wants_logits) expected.push_back(one->logits[end - 1]);
    }
    std::vector<Logits> actual;
    for (const auto row : Must(mixed->Execute(step))) actual.emplace_back(row.begin(), row.end());
    ASSERT_TRUE(actual == expected);
    std::erase_if(running, [](const Progress* one) { return one->computed == kTokens; });
  }
  for (const Progress& one : all) {
    EXPECT_TRUE(StateOf(one.sequence) == one.state);
  }
  EXPECT_FALSE(all[0].state == all[1].state);
}

TEST_P(RecurrentStateTest, AStepFromACheckpointOnlyReadsItAndWritesAllOfTheNewState) {
  const auto executor = ExecutorOn(2);
  const Layout& layout = executor->info().layout;
  const ScratchSequence sequence(layout, SomeTokens(17, 1));
  Must(executor->Execute(std::array{sequence.Chunk(0, 16)}));
  const std::vector<std::byte> checkpoint = StateOf(sequence);

  StepSequence next = sequence.Chunk(16, 17);
  std::vector after(checkpoint.size(), std::byte{0xFF});
  const StatePages apart{.before = sequence.state().data(), .after = after.data()};
  next.states = {&apart, 1};
  const std::span<const float> row = Must(executor->Execute({&next, 1})).front();
  const Logits logits(row.begin(), row.end());
  EXPECT_TRUE(StateOf(sequence) == checkpoint);

  EXPECT_TRUE(std::ranges::equal(
      Must(executor->Execute(std::array{sequence.Chunk(16, 17)})).front(), logits));
  for (const StatePlacement& layer : layout.state_layers()) {
    EXPECT_TRUE(std::ranges::equal(std::span(after).subspan(layer.offset_bytes, layer.bytes),
                                   sequence.state().subspan(layer.offset_bytes, layer.bytes)));
  }
  // The state matters: the same token after a later one has other logits.
  EXPECT_FALSE(std::ranges::equal(
      Must(executor->Execute(std::array{sequence.Chunk(16, 17)})).front(), logits));
}

TEST_P(RecurrentStateTest, ANanStateFailsItsSequenceAndLeavesTheOthersBits) {
  constexpr Token kBroken = 7;
  const auto broken_model = Must(Model::Load(WithNanEmbedding(GetParam(), kBroken)));
  const auto created = broken_model->CreateExecutor({.threads = 2, .kv_cache_bytes = 1 << 24});
  ASSERT_EQ(ErrorOf(created), "no error");
  Executor& executor = **created;
  std::vector<Token> tokens = SomeTokens(24, 1);
  const Logits alone = RunInChunks(executor, tokens, 24).front();
  const ScratchSequence sound(executor.info().layout, tokens);
  tokens[22] = kBroken;
  const ScratchSequence broken(executor.info().layout, tokens);

  Must(executor.Execute(std::array{broken.Chunk(0, 18)}));
  EXPECT_TRUE(executor.SequenceStatus(0));
  StepSequence rest = broken.Chunk(18, 24);
  rest.wants_logits = false;  // So nothing else would tell the engine.
  const auto logits = Must(executor.Execute(std::array{rest, sound.Chunk(0, 24)}));
  EXPECT_THAT(ErrorOf(executor.SequenceStatus(0)), HasSubstr("state at position 22 overflows"));
  EXPECT_TRUE(executor.SequenceStatus(1));
  EXPECT_TRUE(std::ranges::equal(logits.front(), alone));
  // Its pages may go to the next sequence as they are.
  Must(executor.Execute(std::array{broken.Chunk(0, 18)}));
  EXPECT_TRUE(executor.SequenceStatus(0));
}

INSTANTIATE_TEST_SUITE_P(Hybrids, RecurrentStateTest, testing::ValuesIn(HybridModels()),
                         ModelTest::Name);

Layout LayoutOf(Model& model) { return Must(model.CreateExecutor(kRoomyOptions))->info().layout; }

// The shapes are those of make_hybrids.py: (width - 1) * channels, and then the scan's.
TEST(HybridLayoutTest, HasOneStateForEachRecurrentLayerAndKvForEachOther) {
  struct Expected {
    const char* name;
    size_t attention_layers;
    size_t recurrent_layers;
    int32_t floats;
  };
  for (const Expected& expected : {Expected{"jamba", 1, 3, 3 * 256 + 256 * 16},
                                   {"lfm2", 2, 3, 2 * 128},
                                   {"granitehybrid", 1, 2, 3 * (256 + 2 * 32) + 256 * 32},
                                   {"nemotron_h", 1, 2, 3 * (256 + 2 * 2 * 16) + 256 * 16},
                                   {"qwen3next", 1, 3, 3 * (2 * 2 + 4) * 32 + 4 * 32 * 32},
                                   {"falcon-h1", 2, 2, 3 * (256 + 2 * 2 * 16) + 256 * 16},
                                   {"kimi-linear", 1, 2, 3 * 3 * 4 * 32 + 4 * 32 * 32},
                                   {"mamba2", 0, 2, 4 * (256 + 2 * 4 * 16) + 256 * 16}}) {
    SCOPED_TRACE(expected.name);
    const Layout layout = LayoutOf(SharedModel(expected.name));
    EXPECT_EQ(layout.layers().size(), expected.attention_layers);
    EXPECT_EQ(layout.state_layers().size(), expected.recurrent_layers);
    EXPECT_THAT(layout.state_layers(), testing::Each(testing::Field(&StatePlacement::bytes,
                                                                    int64_t{4} * expected.floats)));
  }
}

TEST(HybridLayoutTest, ASlidingWindowAppliesToTheAttentionLayers) {
  const auto model = Must(Model::Load(WithValue("lfm2", "lfm2.attention.sliding_window", 200)));
  EXPECT_THAT(LayoutOf(*model).groups(),
              ElementsAre(testing::Field(&LayerGroup::span,
                                         AttentionSpan{AttentionSpan::Kind::kSliding, 200})));
}

TEST(HybridLayoutTest, OneStateIsAllThatAPureRecurrentModelNeeds) {
  Model& model = SharedModel("mamba2");
  const int64_t bytes = LayoutOf(model).StateBytes();
  EXPECT_EQ(Must(model.CreateExecutor({.kv_cache_bytes = bytes}))->info().max_model_len,
            model.trained_context());
  EXPECT_THAT(ErrorOf(model.CreateExecutor({.kv_cache_bytes = bytes - 1})), HasSubstr("too small"));
}

TEST(HybridLoadTest, RefusesAnotherKindOfRecurrenceByName) {
  EXPECT_THAT(
      ErrorOf(Model::Load(ModelPath("rwkv6qwen2"))),
      testing::AllOf(HasSubstr("this rwkv6qwen2 model"),
                     HasSubstr("uses a recurrent state that is not that of a convolution")));
}

TEST(HybridLoadTest, RefusesShapesThatLlamaCppOrTheKernelsCannotRun) {
  EXPECT_THAT(ErrorOf(Model::Load(ModelPath("lfm2-no-attention"))),
              HasSubstr("a hybrid lacks attention"));
  EXPECT_THAT(ErrorOf(Model::Load(ModelPath("lfm2-wide"))), HasSubstr("more than 16 tokens wide"));
}

TEST(HybridLoadTest, RefusesQuantisedKvWhereThereIsNone) {
  const auto with = [](const char* name, KvType type) {
    return ErrorOf(SharedModel(name).CreateExecutor(
        {.kv_cache_bytes = 1 << 20, .kv_formats = {{type, type}}}));
  };
  EXPECT_THAT(with("mamba2", KvType::kInt8), HasSubstr("mamba2 model: quantised KV applies to"));
  EXPECT_EQ(with("mamba2", KvType::kF16), "no error");
  EXPECT_EQ(with("granitehybrid", KvType::kInt8), "no error");
}

TEST(HybridLoadTest, TakesAMamba2FileAsLlamaCppsConverterWritesIt) {
  const auto model = Must(Model::Load(WithValue("mamba2", "mamba2.attention.head_count", 0)));
  const auto logits_of = [](Model& some) {
    return RunInChunks(*Must(some.CreateExecutor(kRoomyOptions)), SomeTokens(8, 1), 8);
  };
  EXPECT_TRUE(logits_of(*model) == logits_of(SharedModel("mamba2")));
}

TEST(HybridStepTest, FailsWithoutTheStatesThatItsPositionNeeds) {
  const auto executor = Must(SharedModel("lfm2").CreateExecutor(kRoomyOptions));
  const ScratchSequence sequence(executor->info().layout, SomeTokens(8, 1));
  const auto run = [&](StepSequence chunk, std::span<const StatePages> states) {
    chunk.states = states;
    return ErrorOf(executor->Execute({&chunk, 1}));
  };
  const StepSequence first = sequence.Chunk(0, 4);
  const StepSequence second = sequence.Chunk(4, 8);
  EXPECT_THAT(run(first, {}), HasSubstr("states do not fit"));
  EXPECT_THAT(run(first, second.states), HasSubstr("states do not fit"));
  EXPECT_EQ(run(first, first.states), "no error");
  EXPECT_THAT(run(second, first.states), HasSubstr("states do not fit"));
  EXPECT_EQ(run(second, second.states), "no error");
}

}  // namespace
}  // namespace kvkeep
