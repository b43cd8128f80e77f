#include "lib/cache/block_pool.h"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

#include "support/recording_memory.h"

namespace kvkeep {
namespace {

BlockKey Key(int64_t number) { return Hasher().Add("test", number).Finish(); }

void Cache(BlockPool& pool, int64_t number, const CacheOwner& owner = {}) {
  BlockLease lease = pool.Allocate(0);
  pool.Publish(lease, Key(number), owner);
}

TEST(BlockPool, ABlockStaysCachedOnlyIfItHasAKey) {
  RecordingMemory memory;
  BlockPool pool({10}, 40, memory);
  {
    const BlockLease plain = pool.Allocate(0);
    BlockLease keyed = pool.Allocate(0);
    pool.Publish(keyed, Key(1), {});
    const BlockLease again = keyed.Share();
    EXPECT_EQ(pool.held_bytes(), 20);
  }
  EXPECT_EQ(pool.held_bytes(), 0);
  EXPECT_EQ(pool.cached_bytes(), 10);
  EXPECT_EQ(pool.free_bytes(), 30);
  EXPECT_TRUE(pool.Find(Key(1)));
}

TEST(BlockPool, EvictsTheLeastRecentlyUsedAndOnlyForRoom) {
  RecordingMemory memory;
  BlockPool pool({10}, 30, memory);
  for (const int64_t number : {1, 2, 3}) Cache(pool, number);
  pool.Acquire(pool.Find(Key(1)).value()).Reset();
  Cache(pool, 4);
  EXPECT_FALSE(pool.Find(Key(2)));
  for (const int64_t number : {1, 3, 4}) EXPECT_TRUE(pool.Find(Key(number)));
}

TEST(BlockPool, KeepsOneCopyOfABlockThatWasComputedTwice) {
  RecordingMemory memory;
  BlockPool pool({10}, 30, memory);
  BlockLease first = pool.Allocate(0);
  BlockLease second = pool.Allocate(0);
  pool.Publish(first, Key(1), {});
  pool.Publish(second, Key(1), {});
  EXPECT_EQ(first.id(), second.id());
  EXPECT_EQ(pool.free_bytes(), 20);
}

TEST(BlockPool, DroppingAnOwnerClearsItsBlocksAndNoOthers) {
  RecordingMemory memory;
  BlockPool pool({10}, 40, memory);
  Cache(pool, 1, {.id = 1});
  Cache(pool, 2, {.id = 1});
  Cache(pool, 3, {.id = 2});
  BlockLease held = pool.Acquire(pool.Find(Key(2)).value());
  pool.DropOwner(1);
  EXPECT_FALSE(pool.Find(Key(1)) || pool.Find(Key(2)));
  EXPECT_TRUE(pool.Find(Key(3)));
  EXPECT_EQ(memory.clears.size(), 1);
  held.Reset();
  EXPECT_EQ(memory.clears.size(), 2);
  EXPECT_EQ(pool.free_bytes(), 30);
}

TEST(BlockPool, TrimEvictsOverQuotaAndDropsWhatIsOld) {
  RecordingMemory memory;
  BlockPool pool({10}, 100, memory);
  std::vector<std::pair<BlockKey, RemovalCause>> gone;
  pool.set_listener([&](BlockId id, RemovalCause why) { gone.emplace_back(pool.key(id), why); });
  const Instant later = Instant() + std::chrono::seconds(1);
  Cache(pool, 1, {.id = 1});
  pool.set_time(later);
  Cache(pool, 2, {.id = 1});
  for (const int64_t number : {3, 4, 5}) Cache(pool, number, {.id = 2, .quota_bytes = 20});
  pool.Trim(later);
  EXPECT_EQ(gone, (std::vector<std::pair<BlockKey, RemovalCause>>{
                      {Key(1), RemovalCause::kExpired}, {Key(3), RemovalCause::kOverQuota}}));
}

TEST(BlockPool, OneSizeNeverDiscardsMemory) {
  RecordingMemory memory;
  BlockPool pool({10}, 35, memory);
  for (int64_t number = 0; number < 100; ++number) Cache(pool, number);
  EXPECT_TRUE(memory.discards.empty());
  EXPECT_EQ(pool.cached_bytes(), 30);
}

TEST(BlockPool, SizesShareOneBudgetOfResidentMemory) {
  const std::vector<int64_t> sizes = {10, 25, 70};
  constexpr int64_t kCapacity = 300;
  RecordingMemory memory;
  BlockPool pool(sizes, kCapacity, memory);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<BlockLease> leases(12);
  std::set<BlockPlace> resident;
  int32_t discards = 0;
  for (int64_t round = 0; round < 5000; ++round) {
    BlockLease& lease = leases[random() % leases.size()];
    lease.Reset();
    const int32_t size_class = random() % sizes.size();
    if (sizes[size_class] > pool.available_bytes()) continue;
    lease = pool.Allocate(size_class);
    if (random() % 2 == 0) pool.Publish(lease, Key(round), {});

    for (const BlockPlace& place : std::exchange(memory.discards, {})) {
      discards += resident.erase(place);
    }
    resident.insert(pool.place(lease.id()));
    int64_t resident_bytes = 0;
    for (const BlockPlace& place : resident) {
      ASSERT_LE((place.slot + 1) * sizes[place.size_class], kCapacity);
      resident_bytes += sizes[place.size_class];
    }
    ASSERT_LE(resident_bytes, kCapacity);
    ASSERT_GE(pool.free_bytes(), 0);
    for (const BlockLease& held : leases) {
      ASSERT_TRUE(!held || resident.contains(pool.place(held.id())));
    }
  }
  EXPECT_GT(discards, 100);
}

}  // namespace
}  // namespace kvkeep
