#include "lib/cache/prompt_history.h"

#include <gmock/gmock.h>

#include <chrono>

#include "support/fake_executor.h"
#include "support/prompts.h"
#include "support/recording_memory.h"

namespace kvkeep {
namespace {

class PromptHistoryTest : public testing::Test {
 protected:
  static constexpr int64_t kCapacityBytes = 64 << 10;

  void Record(uint32_t seed, int32_t tokens, uint32_t owner_id = 0) {
    Sequence sequence(cache, CacheScope{.owner = {owner_id}}, Prompt(seed, tokens));
    ASSERT_TRUE(sequence.Reserve(tokens));
    sequence.Commit(tokens);
    history.Record(sequence, tokens, Instant());
  }

  std::vector<Miss> MissesOf(uint32_t seed, int32_t tokens) {
    return history.Explain(Sequence(cache, CacheScope{}, Prompt(seed, tokens)), 0);
  }

  RecordingMemory memory;
  KvCache cache{FakeLayout(), int64_t{8} << 20, memory};
  PromptHistory history{16, kCapacityBytes, std::chrono::seconds(1)};
};

TEST_F(PromptHistoryTest, StaysWithinItsMemoryAndKeepsTheNewest) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    Record(seed, 160);
    ASSERT_LE(history.bytes(), kCapacityBytes);
  }
  EXPECT_EQ(MissesOf(0, 160).front().reason, MissReason::kNeverSeen);
  EXPECT_EQ(MissesOf(99, 160).front().reason, MissReason::kEvicted);
}

TEST_F(PromptHistoryTest, KeepsTheHeadOfAPromptThatDoesNotFit) {
  Record(1, 8000);
  EXPECT_LE(history.bytes(), kCapacityBytes);
  EXPECT_THAT(MissesOf(1, 8000),
              testing::ElementsAre(testing::Field(&Miss::reason, MissReason::kEvicted),
                                   testing::Field(&Miss::reason, MissReason::kNeverSeen)));
}

TEST_F(PromptHistoryTest, ExpiryFreesTokensAndForgettingFreesAll) {
  Record(1, 160, /*owner_id=*/1);
  const int64_t bytes_of_one = history.bytes();
  history.Expire(Instant() + std::chrono::seconds(2));
  EXPECT_LE(history.bytes(), bytes_of_one - 160 * int64_t{sizeof(Token)});
  history.Forget(2);
  EXPECT_GT(history.bytes(), 0);
  history.Forget(1);
  EXPECT_EQ(history.bytes(), 0);
}

}  // namespace
}  // namespace kvkeep
