#include "lib/store/ram_store.h"

#include <gtest/gtest.h>

#include <vector>

#include "support/recording_memory.h"

namespace kvkeep {
namespace {

TEST(RamStore, GivesABlockBackOnceAndOnlyIfItIsWhole) {
  constexpr int64_t kBytes = 4096;
  RecordingMemory memory;
  BlockPool pool({kBytes}, kBytes, memory);
  BlockLease evicted = pool.Allocate(0);
  pool.Publish(evicted, BlockKey{1}, {});
  const std::unique_ptr<RamStore> ram = RamStore::Create({kBytes}, kBytes).value();
  const std::vector<std::byte> page(kBytes, std::byte{7});

  for (const bool damaged : {false, true}) {
    ram->Put(pool, evicted.id(), page);
    const BlockId id = ram->pool().Find(BlockKey{1}).value();
    const std::span<std::byte> stored = ram->pages().At(ram->pool().place(id));
    if (damaged) stored[100] ^= std::byte{1};
    std::vector<std::byte> back(kBytes);
    EXPECT_EQ(ram->Take(ram->pool().Acquire(id), back), !damaged);
    EXPECT_EQ(back == page, !damaged);
    EXPECT_FALSE(ram->pool().Find(BlockKey{1}));
    EXPECT_EQ(std::ranges::count(stored, std::byte{0}), kBytes);
  }
}

}  // namespace
}  // namespace kvkeep
