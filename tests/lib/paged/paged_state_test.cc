// Recurrent state in a PagedCache, beside attention layers and alone.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cmath>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/paged_cache.h"
#include "lib/paged/toy_state.h"
#include "support/temp_dir.h"

namespace kvkeep::toy {
namespace {

using StateParts = std::vector<StepPart>;
using Hashes = std::vector<uint64_t>;  // [state layer]

std::vector<Token> Joined(std::vector<Token> head, const std::vector<Token>& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

// Returns each sequence's states.
std::vector<Hashes> RunStateLayers(PagedStep& step) {
  const std::vector<StepSequence> parts = step.parts();
  std::vector<Hashes> hashes(parts.size());
  for (int32_t layer = 0; layer < kStateLayers; ++layer) {
    const std::vector<LayerState> states = step.MapState(layer).value();
    for (size_t i = 0; i < parts.size(); ++i) {
      EXPECT_EQ(states[i].before.empty(), parts[i].first_position == 0);
      EXPECT_NE(states[i].before.data(), states[i].after.data());
      hashes[i].push_back(Scan(layer, parts[i].tokens, states[i]));
    }
  }
  return hashes;
}

// The parameter says whether the model has attention layers too.
class PagedStateTest : public testing::TestWithParam<bool> {
 protected:
  void Reopen() {
    cache_.reset();
    cache_ = PagedCache::Create(layout_, options_).value();
  }

  std::vector<Hashes> Step(const StateParts& parts) {
    PagedStep step = cache_->BeginStep(parts).value();
    if (GetParam()) outputs_ = RunLayers(step);
    std::vector<Hashes> hashes = RunStateLayers(step);
    EXPECT_TRUE(step.Commit());
    return hashes;
  }

  // Computes the rest of the sequence, which has `tokens`, and checks the result against cold.
  void Finish(SequenceId id, const std::vector<Token>& tokens) {
    Hashes hashes;
    while (cache_->Length(id).value().computed_tokens < std::ssize(tokens)) {
      hashes = Step({{id}})[0];
    }
    EXPECT_EQ(hashes, ColdStates(tokens));
    if (GetParam()) {
      EXPECT_EQ(outputs_, Cold(tokens));
    }
  }

  Allocation Run(const std::vector<Token>& prompt, const SequenceOptions& options = {}) {
    Allocation allocation = cache_->Allocate(prompt, options).value();
    Finish(allocation.id, prompt);
    EXPECT_TRUE(cache_->Free(allocation.id));
    return allocation;
  }

  TempDir folder_;
  const Layout layout_ = MakeStateLayout(GetParam());
  PagedCacheOptions options_ = Options();
  std::unique_ptr<PagedCache> cache_ = PagedCache::Create(layout_, options_).value();
  std::vector<float> outputs_;
};

INSTANTIATE_TEST_SUITE_P(, PagedStateTest, testing::Bool(),
                         [](const auto& each) { return each.param ? "Hybrid" : "Recurrent"; });

TEST_P(PagedStateTest, AStepWithNoCountEndsAtTheNextCheckpoint) {
  const SequenceId id = cache_->Allocate(Count(100), {.resume_points = {40}}).value().id;
  for (const int32_t end : {32, 96, 100}) {
    EXPECT_EQ(cache_->Length(id).value().chunk_end, end);
    Step({{id}});
    EXPECT_EQ(cache_->Length(id).value().computed_tokens, end);
  }
  ASSERT_TRUE(cache_->Free(id));
  EXPECT_EQ(cache_->stats().value().checkpoint_bytes, 2 * kStateBytes);
  EXPECT_EQ(Run(Count(100)).cached_tokens, 96);
  EXPECT_EQ(Run(Joined(Count(40), Count(30, 500))).cached_tokens, 32);
}

TEST_P(PagedStateTest, ALongerStepIsRightButSkipsTheCheckpoint) {
  const SequenceId id = cache_->Allocate(Count(100)).value().id;
  EXPECT_EQ(Step({{id, 100}})[0], ColdStates(Count(100)));
  ASSERT_TRUE(cache_->Free(id));
  EXPECT_EQ(Run(Count(100)).cached_tokens, 0);
  EXPECT_EQ(Run(Count(100)).cached_tokens, 96);
}

TEST_P(PagedStateTest, TheNextTurnGoesOnFromTheEndOfTheReply) {
  const SequenceId id = cache_->Allocate(Count(20)).value().id;
  Finish(id, Count(20));
  for (Token token = 20; token < 70; ++token) {
    ASSERT_TRUE(cache_->Extend(id, Count(1, token)));
    EXPECT_EQ(Step({{id}})[0], ColdStates(Count(token + 1)));
  }
  ASSERT_TRUE(cache_->Free(id));
  EXPECT_EQ(Run(Count(90)).cached_tokens, 64);
}

TEST_P(PagedStateTest, ALongExtensionLeavesACheckpointAtItsLastFullBlock) {
  const SequenceId id = cache_->Allocate(Count(20)).value().id;
  Finish(id, Count(20));
  ASSERT_TRUE(cache_->Extend(id, Count(50, 20)));
  Finish(id, Count(70));
  ASSERT_TRUE(cache_->Free(id));
  EXPECT_EQ(Run(Count(90)).cached_tokens, 64);
}

TEST_P(PagedStateTest, ItLearnsWherePromptsPart) {
  const auto question = [](Token first) { return Joined(Count(70), Count(40, first)); };
  const SequenceId decoding = cache_->Allocate(question(200)).value().id;
  Finish(decoding, question(200));
  EXPECT_EQ(Run(question(300)).cached_tokens, 0);
  EXPECT_EQ(Run(question(400)).cached_tokens, 64);
}

TEST_P(PagedStateTest, ForksShareAStateUntilTheyStep) {
  const SequenceId parent = cache_->Allocate(Count(20)).value().id;
  Finish(parent, Count(20));
  const int64_t held_bytes = cache_->stats().value().held_bytes;
  const SequenceId fork = cache_->Fork(parent).value();
  const SequenceId late = cache_->Fork(parent).value();
  EXPECT_EQ(cache_->stats().value().held_bytes, held_bytes);

  ASSERT_TRUE(cache_->Extend(parent, Count(1, 20)) && cache_->Extend(fork, Count(2, 99)));
  EXPECT_THAT(
      Step({{parent}, {fork}}),
      testing::ElementsAre(ColdStates(Count(21)), ColdStates(Joined(Count(20), {99, 100}))));
  ASSERT_TRUE(cache_->Extend(late, Count(30, 20)));
  Finish(late, Count(50));
}

TEST_P(PagedStateTest, AnAbortedStepLeavesTheStateAsItWas) {
  const SequenceId id = cache_->Allocate(Count(40)).value().id;
  for (const int32_t tokens : {5, 27, 1}) {  // From nothing, from a state, and from a checkpoint.
    PagedStep step = cache_->BeginStep(StateParts{{id, tokens}}).value();
    for (int32_t layer = 0; layer < kStateLayers; ++layer) {
      std::ranges::fill(step.MapState(layer).value()[0].after, std::byte{7});
    }
    step.Abort();
    Step({{id, tokens}});
  }
  Finish(id, Count(40));
}

TEST_P(PagedStateTest, CommitRefusesAStepThatLeftAStateOut) {
  PagedStep step = cache_->BeginStep(StateParts{{cache_->Allocate(Count(9)).value().id}}).value();
  EXPECT_TRUE(step.parts()[0].states.empty());
  const StatePages second_group = step.sequences()[0].states[1];
  if (GetParam()) RunLayers(step);
  EXPECT_EQ(step.MapState(3).error().message, "state_layer must be from 0 to 2, not 3");
  for (int32_t layer = 0; layer < kStateLayers; ++layer) {
    EXPECT_THAT(step.Commit().error().message,
                testing::HasSubstr("recurrent layer " + std::to_string(layer) + " has not been"));
    EXPECT_EQ(step.MapState(layer).value()[0].after.size(), layout_.state_layers()[layer].bytes);
  }
  EXPECT_EQ(step.MapState(2).value()[0].after.data(), second_group.after);
  EXPECT_TRUE(step.Commit());
}

TEST_P(PagedStateTest, TheLeastPoolHasTwoStatesAndCheckpointsGiveWay) {
  options_.kv_cache_bytes = layout_.PeakBytes(1, 1) + kStateBytes - 1;
  EXPECT_THAT(PagedCache::Create(layout_, options_).error().message,
              testing::HasSubstr("with the state before and after it"));

  options_.kv_cache_bytes = layout_.PeakBytes(48, 1) + kStateBytes;
  Reopen();
  const SequenceId id = cache_->Allocate(Count(40), {.resume_points = {16}}).value().id;
  Finish(id, Count(40));
  ASSERT_TRUE(cache_->Extend(id, Count(8, 40)));
  for (int32_t tokens = 41; tokens <= 48; ++tokens) {
    EXPECT_EQ(Step({{id, 1}})[0], ColdStates(Count(tokens)));
  }
  // Without attention layers, length costs nothing.
  EXPECT_EQ(cache_->Allocate(Count(49)).has_value(), !GetParam());
}

TEST_P(PagedStateTest, AStepThatDoesNotFitReservesNoState) {
  options_.kv_cache_bytes = 2 * layout_.PeakBytes(16, 16) + kStateBytes;
  Reopen();
  const SequenceId first = cache_->Allocate(Count(9)).value().id;
  const SequenceId second = cache_->Allocate(Count(9, 50)).value().id;
  Step({{first, 4}, {second, 4}});
  const int64_t held_bytes = cache_->stats().value().held_bytes;
  EXPECT_EQ(cache_->BeginStep(StateParts{{first}, {second}}).error().code, ErrorCode::kOverloaded);
  EXPECT_EQ(cache_->stats().value().held_bytes, held_bytes);
  // One at a time they need three states, since only a sequence in a step needs two.
  Finish(first, Count(9));
  Finish(second, Count(9, 50));
}

TEST_P(PagedStateTest, ACheckpointThatThePoolEvictsComesBackFromRam) {
  options_.kv_cache_bytes = layout_.PeakBytes(100, 100) + kStateBytes;
  options_.tiers = {.ram_bytes = 1 << 20, .state_directory = folder_.path()};
  Reopen();
  Run(Count(100));
  Run(Count(100, 500));
  EXPECT_EQ(Run(Count(100)).restored_tokens, (std::map<std::string, int32_t>{{"ram", 96}}));
}

TEST_P(PagedStateTest, CheckpointsOutliveTheCacheUntilTheirTenantIsErased) {
  options_.tiers = {.disk_directory = folder_.path() / "blocks",
                    .disk_bytes = 16 << 20,
                    .state_directory = folder_.path() / "state",
                    .timeout = std::chrono::seconds(20)};
  Reopen();
  Run(Count(100), {"a"});
  ASSERT_TRUE(cache_->Flush());
  EXPECT_GE(cache_->stats().value().tiers[0].written_bytes, kStateBytes);
  EXPECT_EQ(Run(Count(100), {"b"}).cached_tokens, 0);

  Reopen();
  EXPECT_EQ(Run(Count(100), {"a"}).restored_tokens, (std::map<std::string, int32_t>{{"disk", 96}}));
  const SequenceId under_way = cache_->Allocate(Count(140), {"a"}).value().id;
  ASSERT_TRUE(cache_->Erase("a"));
  Finish(under_way, Count(140));
  ASSERT_TRUE(cache_->Free(under_way));
  EXPECT_EQ(cache_->stats().value().checkpoint_bytes, 0);

  Reopen();
  EXPECT_EQ(Run(Count(140), {"a"}).cached_tokens, 0);
  EXPECT_EQ(Run(Count(100), {"b"}).cached_tokens, 96);
}

TEST(PagedStateOverflowTest, ASequenceThatOverflowsKeepsItsEarlierState) {
  const auto cache = PagedCache::Create(MakeStateLayout(true), Options()).value();
  const SequenceId id = cache->Allocate(Count(3)).value().id;
  Hashes hashes;
  for (const float element : {1.0F, NAN, 1.0F}) {
    PagedStep step = cache->BeginStep(StateParts{{id, 1}}).value();
    const std::vector<float> row(2 * kDim, element);
    const InputTensor input{.data = row.data(), .rows = 1, .heads = 2, .dim = kDim};
    ASSERT_TRUE(step.Append(0, input, input) && step.Append(1, input, input));
    hashes = RunStateLayers(step)[0];
    EXPECT_EQ(step.Commit().has_value(), !std::isnan(element));
  }
  EXPECT_EQ(hashes, ColdStates(Count(2)));
}

TEST(PagedStateAloneTest, AStateMayBeWrittenThroughTheStepsViewsAlone) {
  const auto cache = PagedCache::Create(MakeStateLayout(false), Options()).value();
  const SequenceId id = cache->Allocate(Count(3)).value().id;
  PagedStep step = cache->BeginStep(StateParts{{id, 1}}).value();
  step.sequences()[0].states[1].after[0] = std::byte{7};
  ASSERT_TRUE(step.Commit());

  step = cache->BeginStep(StateParts{{id}}).value();
  EXPECT_EQ(step.MapState(2).value()[0].before[0], std::byte{7});
  EXPECT_EQ(step.Append(0, {}).error().message,
            "layer 0 does not exist: the layout has no attention layer");
}

}  // namespace
}  // namespace kvkeep::toy
