#include "lib/host/ram_tier.h"

#include <sys/stat.h>

#include <random>

#include "lib/host/fixture.h"

namespace kvkeep {
namespace {

class RamTierTest : public testing::Test {
 protected:
  static BlockName NameOf(int number) {
    return {.id = Hasher().Add("number", int64_t{number}).Finish()};
  }

  bool Add(int number, int64_t bytes) {
    const Arena::Block block = ram.Allocate(bytes, Deadline());
    if (!block) return false;
    block->name = NameOf(number);
    std::ranges::fill(arena->Writable(*block), static_cast<std::byte>(number));
    return ram.Put(block, 0);
  }

  int64_t StoredBytes() const {
    TierStats stats;
    ram.AddStats(stats);
    return stats.stored_bytes;
  }

  const std::unique_ptr<Arena> arena = Arena::Create(4 * kMiB).value();
  TierPolicy policy;
  RamTier ram{*arena, 4 * kMiB, {}, policy};
};

TEST_F(RamTierTest, ALargeBlockAmongSmallOnesEvictsAboutItsOwnSize) {
  std::vector<BlockName> names;
  for (int i = 0; i < 1024; ++i) {
    ASSERT_TRUE(Add(i, 4 * kKiB));
    names.push_back(NameOf(i));
  }
  // NOLINTNEXTLINE(bugprone-random-generator-seed)
  std::shuffle(names.begin(), names.end(), std::mt19937(1));
  ram.Contains(names, Recency::kRenew);
  ASSERT_TRUE(Add(2000, kMiB));
  EXPECT_EQ(StoredBytes(), 4 * kMiB);
}

TEST_F(RamTierTest, NothingIsEvictedInVainAroundBlocksThatAreInTransit) {
  std::vector<RamTier::Block> held;
  for (int i = 0; i < 64; ++i) {
    ASSERT_TRUE(Add(i, 64 * kKiB));
    const BlockName name = NameOf(i);
    if (i % 8 == 7) held.push_back(ram.Find({&name, 1}).front());
  }
  EXPECT_FALSE(Add(100, kMiB));
  EXPECT_EQ(StoredBytes(), 4 * kMiB);
  held[4] = held[5] = nullptr;
  EXPECT_TRUE(Add(100, kMiB));
  EXPECT_EQ(StoredBytes(), 4 * kMiB);
}

TEST_F(RamTierTest, RoomGoesToTheEarliestDeadlineHoweverLargeItsBlock) {
  const Deadline start = std::chrono::steady_clock::now();
  // Each takes a block again as soon as it has given one back, which alone would never leave
  // enough.
  std::vector<std::jthread> small;
  small.reserve(4);
  for (int i = 0; i < 4; ++i) {
    small.emplace_back(
        [&](const std::stop_token& stop, Arena::Block block) {
          while (!stop.stop_requested()) {
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
            block.reset();
            block = ram.Allocate(kMiB, start + std::chrono::minutes(1));
            EXPECT_NE(block, nullptr);
          }
        },
        ram.Allocate(kMiB, start + std::chrono::minutes(1)));
  }
  EXPECT_NE(ram.Allocate(4 * kMiB, start + std::chrono::seconds(30)), nullptr);
}

TEST_F(RamTierTest, ASmallBlockCommitsNoMemoryForALargeOneBeforeIt) {
  const Arena::Block large = arena->Allocate(2 * kMiB);
  ASSERT_TRUE(Add(1, 4 * kKiB));
  struct stat memory{};
  ASSERT_EQ(fstat(arena->memory().get(), &memory), 0);
  EXPECT_EQ(memory.st_blocks * 512, 2 * kMiB);
}

TEST_F(RamTierTest, ABlockThatIsBeingReadKeepsItsBytesWhateverIsEvicted) {
  ASSERT_TRUE(Add(1, 64 * kKiB));
  const BlockName name = NameOf(1);
  RamTier::Block held = ram.Find({&name, 1}).front();
  ram.Remove(name);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int i = 2; i < 200; ++i) ASSERT_TRUE(Add(i, 4 * kKiB * (1 + random() % 64)));
  EXPECT_EQ(std::ranges::count(held->payload, std::byte{1}), 64 * kKiB);
  EXPECT_FALSE(Add(200, 4 * kMiB));
  held.reset();
  EXPECT_TRUE(Add(200, 4 * kMiB));
}

}  // namespace
}  // namespace kvkeep
