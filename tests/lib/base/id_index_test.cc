#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "lib/base/id_list.h"

namespace kvkeep {
namespace {

// Ids come back at once, with the same hash or another, and several share each hash.
TEST(IdIndex, FindsExactlyWhatIsInIt) {
  constexpr uint64_t kAbsent = UINT64_MAX;
  IdIndex index;
  std::vector<uint64_t> hashes(3000, kAbsent);  // [id]
  std::mt19937 random(1);                       // NOLINT(bugprone-random-generator-seed)
  const auto has = [&](uint64_t hash, uint32_t id) {
    return index.Find(hash, [&](uint32_t each) { return each == id; }) == id;
  };
  for (int step = 0; step < 40'000; ++step) {
    const auto id = static_cast<uint32_t>(random() % (step % 2 == 0 ? hashes.size() : 3));
    if (const uint64_t hash = std::exchange(hashes[id], kAbsent); hash != kAbsent) {
      ASSERT_TRUE(has(hash, id));
      index.Remove(hash, id);
      ASSERT_FALSE(has(hash, id));
    } else {
      hashes[id] = random() % (id < 3 ? 2 : 1000);
      index.Insert(hashes[id], id);
    }
  }
  EXPECT_EQ(index.size(), hashes.size() - std::ranges::count(hashes, kAbsent));
}

}  // namespace
}  // namespace kvkeep
