// Quantised KV in the tiers: blocks of two sizes, and the constants that they were made with.
#include <gmock/gmock.h>

#include <chrono>

#include "support/every_tier.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

FakeExecutor Calibrated(const std::string& constants) {
  FakeExecutor executor(QuantisedFakeLayout());
  EXPECT_TRUE(executor.AdoptKvConstants(constants));
  return executor;
}

using QuantisedTier = TierTest;
INSTANTIATE_TEST_SUITE_P(Each, QuantisedTier, kEveryTier);
using QuantisedStore = TierTest;
INSTANTIATE_TEST_SUITE_P(Each, QuantisedStore, kEveryStore);

// Each answer is a hash of every byte of its KV.
TEST_P(QuantisedTier, TenTripsGiveTheSameBytes) {
  Start(256, Calibrated("first"));
  const Layout& layout = fake->executor().info().layout;
  ASSERT_GT(layout.BlockBytes(0, 0), layout.BlockBytes(0, 1));
  for (int trip = 0; trip <= 10; ++trip) {
    EXPECT_EQ(fake->Ask(Prompt(1, 250)).cached_tokens, trip == 0 ? 0 : 240);
    EXPECT_EQ(fake->Ask(Prompt(2, 250)).cached_tokens, trip == 0 ? 0 : 240);
  }
  EXPECT_EQ(tier().hit_blocks, 10 * 2 * 15);
}

TEST_P(QuantisedStore, ALaterProcessTakesTheStoredConstants) {
  Start(256, Calibrated("first")).Ask(Prompt(1, 100));
  Start(256, Calibrated("second"));
  EXPECT_EQ(fake->executor().info().kv_constants, "first");
  EXPECT_EQ(fake->Ask(Prompt(1, 100)).cached_tokens, 96);
}

TEST_P(QuantisedStore, BlocksMissOnceTheirConstantsAreDamaged) {
  Start(256, Calibrated("first")).Ask(Prompt(1, 20));
  fake.reset();
  ASSERT_EQ(storage->blocks.size(), 2);
  for (auto& [id, entry] : storage->blocks) {
    if (entry.payload.size() == kBlockAlignmentBytes) entry.payload[9] ^= std::byte{1};
  }
  Start(256, Calibrated("second"));
  EXPECT_EQ(fake->executor().info().kv_constants, "second");
  EXPECT_EQ(fake->Ask(Prompt(1, 20)).cached_tokens, 0);
  EXPECT_EQ(Start(256, Calibrated("third")).Ask(Prompt(1, 20)).cached_tokens, 16);
}

TEST_P(QuantisedStore, ConstantsThatCannotBeUsedMakeMissesAndANotice) {
  FakeExecutor first(QuantisedFakeLayout());
  first.mutable_info().kv_constants = "unusable";
  Start(256, first).Ask(Prompt(1, 100));
  EXPECT_EQ(Start(256, Calibrated("second")).Ask(Prompt(1, 100)).cached_tokens, 0);
  EXPECT_THAT(fake->notices(), testing::HasSubstr("other KV constants"));
  EXPECT_EQ(Start(256, first).Ask(Prompt(1, 100)).cached_tokens, 96);
}

TEST_P(QuantisedStore, StartsWithItsOwnConstantsIfTheStoreIsDown) {
  Start(256, Calibrated("first")).Ask(Prompt(1, 100));
  fake.reset();
  storage->down = true;
  EXPECT_EQ(Start(256, Calibrated("second")).Ask(Prompt(1, 100)).cached_tokens, 0);
}

}  // namespace
}  // namespace kvkeep
