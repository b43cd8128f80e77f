#include <gtest/gtest.h>

#include <map>
#include <random>
#include <vector>

#include "lib/cache/block_pool.h"

namespace kvkeep {
namespace {

TEST(LearnedPolicy, NeverEvictsABlockThatACachedOneFollows) {
  NoBlockMemory memory;
  BlockPool pool({1}, 60, memory, MakeLearnedPolicy());
  std::map<BlockKey, BlockKey> parents;  // Of the blocks that are in the pool.
  pool.set_listener([&](BlockId id, RemovalCause /*why*/) {
    parents.erase(pool.key(id));
    for (const auto& [child, parent] : parents) ASSERT_NE(parent, pool.key(id));
  });
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int request = 0; request < 1000; ++request) {
    std::vector<BlockLease> table;
    BlockKey key{};
    for (auto depth = 1 + random() % 12; depth > 0; --depth) {
      const BlockKey parent = key;
      key = Hasher().Add("parent", parent).Add("branch", random() % 4 == 0 ? 1 : 0).Finish();
      const std::optional<BlockId> id = pool.Find(key);
      table.push_back(id ? pool.Acquire(*id) : pool.Allocate(0));
      if (!id) pool.Publish(table.back(), key, {});
      parents[key] = parent;
    }
    const BlockPool::ChainRelease chain(pool);
    while (!table.empty()) table.pop_back();
  }
  pool.CheckInvariants();
  EXPECT_GT(pool.evictions(), 1000);
}

}  // namespace
}  // namespace kvkeep
