#include "lib/schedule/chunking.h"

#include <gmock/gmock.h>

#include <deque>
#include <vector>

#include "support/fake_executor.h"
#include "support/prompts.h"
#include "support/recording_memory.h"

namespace kvkeep {
namespace {

using testing::ElementsAre;

// The tokens that each of `prompts` gets in their first step.
std::vector<int32_t> Shares(const std::vector<std::vector<Token>>& prompts, int32_t step_tokens) {
  RecordingMemory memory;
  KvCache cache(FakeLayout(), kBlockAlignmentBytes, memory);
  std::deque<SequenceGroup> groups;
  std::deque<Job> jobs;
  std::vector<Job*> order;
  order.reserve(prompts.size());
  for (const std::vector<Token>& prompt : prompts) {
    groups.emplace_back(groups.size(), Sequence(cache, CacheScope{}, prompt));
    order.push_back(&jobs.emplace_back(Job{{.id = RequestId{jobs.size()}}, groups.back()}));
  }
  std::vector<int32_t> shares(prompts.size());
  for (const Chunk& chunk : ShareStep(order, {step_tokens, 16})) {
    shares[static_cast<size_t>(chunk.job->id())] = chunk.tokens;
  }
  return shares;
}

TEST(Chunking, DecodesGoFirstAndAChunkEndsWithABlock) {
  EXPECT_THAT(Shares({Prompt(1, 1000), Prompt(2, 1), Prompt(3, 1)}, 128), ElementsAre(112, 1, 1));
}

TEST(Chunking, EqualPromptsGoOneAfterAnother) {
  EXPECT_THAT(Shares({Prompt(1, 1000), Prompt(2, 1000)}, 128), ElementsAre(128, 0));
}

TEST(Chunking, AShortPromptPassesALongOne) {
  EXPECT_THAT(Shares({Prompt(1, 1000), Prompt(2, 900), Prompt(3, 32)}, 128),
              ElementsAre(64, 32, 32));
}

TEST(Chunking, ShortPromptsLeaveHalfToTheOldest) {
  EXPECT_THAT(Shares({Prompt(1, 1000), Prompt(2, 64), Prompt(3, 64)}, 128), ElementsAre(64, 64, 0));
}

TEST(Chunking, OnlyOneJobComputesASharedBlock) {
  const std::vector<Token> first = Join(Prompt(1, 32), Prompt(2, 8));
  EXPECT_THAT(Shares({first, Join(Prompt(1, 32), Prompt(3, 4))}, 128), ElementsAre(40, 0));
  EXPECT_THAT(Shares({first, Join(Prompt(4, 32), Prompt(3, 4))}, 128), ElementsAre(40, 36));
}

TEST(Chunking, NobodyWaitsForABlockThatItMustComputeAnyway) {
  EXPECT_THAT(Shares({Prompt(1, 16), Prompt(1, 16)}, 128), ElementsAre(16, 16));
}

// The chunk of a prompt that is computed up to `position`, beside a stream of the tenant "a".
int32_t ChunkBesideAStream(const std::string& tenant, int32_t position) {
  RecordingMemory memory;
  KvCache cache(FakeLayout(), int64_t{64} << 20, memory);
  const SequenceGroup decoding(1, Sequence(cache, std::nullopt, Prompt(1, 1)));
  SequenceGroup prefilling(2, Sequence(cache, std::nullopt, Prompt(2, position + 1000)));
  EXPECT_TRUE(prefilling.sequence().Reserve(position));
  prefilling.Commit(position);
  Job stream{{.id = RequestId{1}, .tenant = "a"}, decoding};
  Job prompt{{.id = RequestId{2}, .tenant = tenant}, prefilling};
  return ShareStep(std::vector{&stream, &prompt}, {512, 16}).back().tokens;
}

TEST(Chunking, AnotherTenantsStreamWaitsOnlyForAShortChunk) {
  EXPECT_EQ(ChunkBesideAStream("a", 2048), 496);
  EXPECT_EQ(ChunkBesideAStream("b", 16), 64);
  EXPECT_EQ(ChunkBesideAStream("b", 2048), 32);
  EXPECT_EQ(ChunkBesideAStream("b", 32768), 16);
}

TEST(Chunking, AStepSmallerThanABlockStillAdvances) {
  EXPECT_THAT(Shares({Prompt(1, 100), Prompt(2, 1)}, 2), ElementsAre(1, 1));
}

}  // namespace
}  // namespace kvkeep
