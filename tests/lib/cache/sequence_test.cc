#include "lib/cache/sequence.h"

#include <gtest/gtest.h>

#include <optional>
#include <vector>

#include "support/fake_executor.h"
#include "support/prompts.h"
#include "support/recording_memory.h"

namespace kvkeep {
namespace {

constexpr int64_t kBlockBytes = kBlockAlignmentBytes;
constexpr AttentionSpan kWindowOf32{AttentionSpan::Kind::kSliding, 32};

void Compute(Sequence& sequence, int32_t count) {
  ASSERT_TRUE(sequence.Reserve(count));
  sequence.Commit(count);
}

class SequenceTest : public testing::Test {
 protected:
  void MakeCache(int32_t blocks, const std::vector<AttentionSpan>& spans = {{}}) {
    cache.emplace(FakeLayout(spans), blocks * kBlockBytes, memory);
  }

  Sequence Computed(const std::vector<Token>& tokens) {
    Sequence sequence(*cache, CacheScope{}, tokens);
    Compute(sequence, sequence.num_tokens());
    return sequence;
  }

  int32_t Hit(const std::vector<Token>& tokens, std::optional<CacheScope> scope = CacheScope{}) {
    Sequence sequence(*cache, scope, tokens);
    sequence.AdoptCachedPrefix();
    return sequence.num_computed_tokens();
  }

  int64_t HeldBlocks() const { return cache->pool().held_bytes() / kBlockBytes; }

  RecordingMemory memory;
  std::optional<KvCache> cache;
};

TEST_F(SequenceTest, AllocatesOnDemandOrNotAtAll) {
  MakeCache(3);
  Sequence sequence(*cache, CacheScope{}, Prompt(1, 100));
  Compute(sequence, 17);
  EXPECT_EQ(HeldBlocks(), 2);
  EXPECT_FALSE(sequence.Reserve(32));
  EXPECT_EQ(HeldBlocks(), 2);
  EXPECT_TRUE(sequence.Reserve(31));
}

TEST_F(SequenceTest, HitsWholeBlocksOfTheCommonPrefix) {
  MakeCache(20);
  Computed(Prompt(1, 100));
  EXPECT_EQ(Hit(Prompt(1, 200)), 96);
  EXPECT_EQ(Hit(Join(Prompt(1, 40), Prompt(2, 60))), 32);
  EXPECT_EQ(Hit(Prompt(2, 100)), 0);
  EXPECT_EQ(Hit(Prompt(1, 200), CacheScope{.root_key = {1}}), 0);
  EXPECT_EQ(Hit(Prompt(1, 200), std::nullopt), 0);
}

TEST_F(SequenceTest, AlwaysLeavesTheLastTokenToCompute) {
  MakeCache(20);
  Computed(Prompt(1, 64));
  EXPECT_EQ(Hit(Prompt(1, 64)), 48);
  EXPECT_EQ(Hit(Prompt(1, 65)), 64);
}

TEST_F(SequenceTest, EvictsATailBeforeItsHead) {
  MakeCache(8);
  Computed(Prompt(1, 96));
  Computed(Prompt(2, 64));
  EXPECT_EQ(Hit(Prompt(1, 200)), 64);
}

TEST_F(SequenceTest, AForkCopiesOnlyTheBlockThatBothWrite) {
  MakeCache(20);
  Sequence parent = Computed(Prompt(1, 40));
  Sequence child = parent.Fork();
  EXPECT_EQ(HeldBlocks(), 3);

  const BlockPool& pool = cache->pool();
  const BlockPlace shared = pool.place(parent.block_tables()[0][2].id());
  child.Append(1);
  Compute(child, 1);
  parent.Append(2);
  Compute(parent, 1);
  EXPECT_EQ(HeldBlocks(), 4);
  ASSERT_EQ(memory.copies.size(), 1);
  EXPECT_EQ(memory.copies[0], std::pair(shared, pool.place(child.block_tables()[0][2].id())));
  EXPECT_EQ(pool.place(parent.block_tables()[0][2].id()), shared);
}

TEST_F(SequenceTest, AForkCannotWriteWithoutRoomForItsCopy) {
  MakeCache(3);
  Sequence parent = Computed(Prompt(1, 40));
  Sequence child = parent.Fork();
  child.Append(1);
  EXPECT_FALSE(child.Reserve(1));
  parent.Release();
  EXPECT_TRUE(child.Reserve(1));
  EXPECT_TRUE(memory.copies.empty());
}

TEST_F(SequenceTest, ASuspendedSequenceResumesWithOnlyItsLastTokenToCompute) {
  MakeCache(20, {{}, kWindowOf32});
  for (const int32_t tokens : {5, 40, 47, 48}) {
    Sequence sequence = Computed(Prompt(tokens, tokens));
    sequence.Append(1);
    sequence.Suspend();
    EXPECT_EQ(HeldBlocks(), 0);
    sequence.AdoptCachedPrefix();
    EXPECT_EQ(sequence.num_computed_tokens(), tokens);
    Compute(sequence, 1);
    EXPECT_EQ(Hit(Join(Prompt(tokens, tokens), {1, 2})), (tokens + 1) / 16 * 16);
  }
  EXPECT_TRUE(memory.copies.empty());
}

TEST_F(SequenceTest, AWindowLeavesHolesBehindIt) {
  MakeCache(40, {{}, kWindowOf32});
  const Sequence sequence = Computed(Prompt(1, 160));
  EXPECT_EQ(HeldBlocks(), 10 + 2);
  EXPECT_FALSE(sequence.block_tables()[1][7]);
  EXPECT_TRUE(sequence.block_tables()[1][8]);
}

TEST_F(SequenceTest, AWindowNeedsOnlyTheBlocksThatItSees) {
  MakeCache(20, {{}, kWindowOf32});
  Computed(Prompt(1, 160));
  EXPECT_EQ(Hit(Prompt(1, 161)), 160);
  Computed(Prompt(2, 64));  // Evicts the eight blocks that fell out of the window.
  EXPECT_EQ(Hit(Prompt(1, 161)), 160);
  EXPECT_EQ(Hit(Prompt(1, 100)), 0);
}

}  // namespace
}  // namespace kvkeep
