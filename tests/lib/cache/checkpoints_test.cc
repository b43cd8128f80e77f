#include <gmock/gmock.h>

#include <optional>
#include <vector>

#include "lib/cache/sequence.h"
#include "support/fake_executor.h"
#include "support/prompts.h"
#include "support/recording_memory.h"

namespace kvkeep {
namespace {

using testing::ElementsAre;

constexpr int64_t kStateBytes = 64 * kBlockAlignmentBytes;  // As much as 1,024 tokens.

class CheckpointsTest : public testing::Test {
 protected:
  void MakeCache(int64_t bytes, const Layout& layout = HybridFakeLayout({kStateBytes})) {
    cache.emplace(layout, bytes, memory,
                  MakeCheckpointPolicy(layout, std::make_shared<TierPolicy>()));
  }

  Sequence Start(const std::vector<Token>& tokens) {
    Sequence sequence(*cache, CacheScope{}, tokens);
    sequence.AnnouncePrompt(0);
    sequence.AdoptCachedPrefix();
    return sequence;
  }

  // Returns where each step ended.
  static std::vector<int32_t> Compute(Sequence& sequence) {
    std::vector<int32_t> ends;
    while (sequence.num_remaining_tokens() > 0) {
      const int32_t count = sequence.ChunkEnd() - sequence.num_computed_tokens();
      EXPECT_TRUE(sequence.Reserve(count));
      sequence.Commit(count);
      ends.push_back(sequence.num_computed_tokens());
    }
    return ends;
  }

  void Serve(const std::vector<Token>& tokens) {
    Sequence sequence = Start(tokens);
    Compute(sequence);
    sequence.CheckpointEnd();
  }

  int32_t WouldHit(const std::vector<Token>& tokens) {
    const Sequence sequence(*cache, CacheScope{}, tokens);
    return sequence.PrefixTokens(sequence.LongestCachedPrefix());
  }

  RecordingMemory memory;
  std::optional<KvCache> cache;
};

TEST_F(CheckpointsTest, AreSparserWhereTheyAreLargeBesideTheAttentionBlocks) {
  MakeCache(100 * kStateBytes);
  {
    Sequence sequence = Start(Prompt(1, 8000));
    EXPECT_THAT(Compute(sequence), ElementsAre(2048, 4096, 6144, 7680, 7984, 8000));
  }
  MakeCache(100 * kStateBytes, HybridFakeLayout({kBlockAlignmentBytes}));
  Sequence sequence = Start(Prompt(1, 2000));
  EXPECT_THAT(Compute(sequence), ElementsAre(512, 1024, 1536, 1984, 2000));
}

TEST_F(CheckpointsTest, NoSparseOneCloselyFollowsAnother) {
  MakeCache(100 * kStateBytes);
  Sequence sequence = Start(Prompt(1, 8000));
  sequence.AddResumePoint(2001);
  EXPECT_THAT(Compute(sequence), ElementsAre(2000, 4096, 6144, 7680, 7984, 8000));
}

TEST_F(CheckpointsTest, OneIsTakenForEachPendingPromptThatParts) {
  MakeCache(100 * kStateBytes);
  const Sequence early = Start(Join(Prompt(1, 70), Prompt(2, 100)));
  const Sequence late = Start(Join(Prompt(1, 200), Prompt(3, 100)));
  Start(Join(Prompt(1, 130), Prompt(4, 100)));  // It is gone again.
  Sequence sequence = Start(Prompt(1, 300));
  EXPECT_THAT(Compute(sequence), ElementsAre(64, 192, 288, 300));
}

TEST_F(CheckpointsTest, AReplyKeepsOneAtItsLastFullBlockAndCopiesNothing) {
  MakeCache(100 * kStateBytes);
  const std::vector<Token> tokens = Prompt(1, 200);
  Sequence sequence = Start(Prompt(1, 40));
  for (int32_t position = 40; position < 170; ++position) {
    Compute(sequence);
    EXPECT_LE(cache->CheckpointBytes(), 2 * kStateBytes);
    EXPECT_LT(cache->pool().held_bytes(), 2 * kStateBytes);
    sequence.Append(tokens[position]);
  }
  EXPECT_EQ(sequence.CheckpointEnd(), 160 / 16 - 1);
  sequence.Release();
  EXPECT_EQ(WouldHit(tokens), 160);
  EXPECT_EQ(WouldHit(Prompt(1, 160)), 32);
  EXPECT_TRUE(memory.copies.empty());
}

TEST_F(CheckpointsTest, AStateThatAFailedStepWasWritingIsNotKept) {
  MakeCache(100 * kStateBytes);
  for (const bool fails : {false, true}) {
    Sequence sequence = Start(Prompt(fails ? 1 : 2, 200));
    ASSERT_TRUE(sequence.Reserve(64));
    sequence.Commit(64);
    ASSERT_TRUE(!fails || sequence.Reserve(64));
    EXPECT_EQ(sequence.CheckpointEnd().has_value(), !fails);
  }
}

TEST_F(CheckpointsTest, GiveWayInAPoolWithRoomForOneState) {
  MakeCache(kStateBytes + 20 * kBlockAlignmentBytes);
  Serve(Prompt(1, 300));
  EXPECT_EQ(WouldHit(Prompt(1, 300)), 0);
  Serve(Prompt(1, 288));
  EXPECT_EQ(WouldHit(Prompt(1, 300)), 288);
  Serve(Prompt(1, 300));  // It can still go on from there.
}

TEST_F(CheckpointsTest, AReplyDoesNotEvictItsPromptsFromAPoolOfTwoStates) {
  MakeCache(2 * kStateBytes + 20 * kBlockAlignmentBytes);
  Sequence sequence = Start(Prompt(1, 40));
  for (Token token = 0; token < 40; ++token) {
    Compute(sequence);
    sequence.Append(token);
  }
  EXPECT_EQ(WouldHit(Prompt(1, 40)), 32);
}

TEST_F(CheckpointsTest, AForkStepsWithinTheRoomThatWasCountedWhenItsStateIsCachedAlready) {
  MakeCache(2 * kStateBytes, RecurrentFakeLayout({kStateBytes}));
  Serve(Prompt(1, 16));
  Sequence parent = Start(Prompt(1, 16));
  Compute(parent);
  Sequence fork = parent.Fork();
  fork.Append(1);
  EXPECT_THAT(Compute(fork), ElementsAre(17));
}

TEST_F(CheckpointsTest, AParentThatForksHaveReplacedLeavesNone) {
  MakeCache(100 * kStateBytes);
  Sequence parent = Start(Prompt(1, 16));
  Compute(parent);
  Sequence fork = parent.Fork();
  EXPECT_EQ(parent.CheckpointEnd(), std::nullopt);
  parent.Release();
  EXPECT_EQ(fork.CheckpointEnd(), 0);
}

TEST_F(CheckpointsTest, ARollingOneThatAForkHeldDoesNotStayRolling) {
  MakeCache(100 * kStateBytes);
  Sequence parent = Start(Prompt(1, 16));
  Compute(parent);
  const Sequence fork = parent.Fork();
  for (Token token = 0; token < 17; ++token) {
    parent.Append(token);
    Compute(parent);
  }
  EXPECT_EQ(cache->pool().rolling_bytes(), kStateBytes);
  parent.Release();
  EXPECT_EQ(cache->pool().rolling_bytes(), 0);
}

TEST_F(CheckpointsTest, OneThatSavesLittleGoesBeforeAnOlderOneThatSavesMuch) {
  MakeCache(4 * kStateBytes);
  Serve(Prompt(1, 497));
  Serve(Prompt(2, 17));
  EXPECT_EQ(WouldHit(Prompt(2, 17)), 16);
  Serve(Prompt(3, 17));
  EXPECT_EQ(WouldHit(Prompt(2, 17)), 0);
  EXPECT_EQ(WouldHit(Prompt(1, 497)), 496);
}

}  // namespace
}  // namespace kvkeep
