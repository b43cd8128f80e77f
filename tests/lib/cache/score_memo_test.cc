#include "lib/cache/score_memo.h"

#include <gtest/gtest.h>

#include <vector>

namespace kvkeep {
namespace {

TEST(ScoreMemo, DropsTheLeastRecentlyUsedAndAnErasedOwnersScores) {
  const std::vector<float> scores(1000);
  ScoreMemo memo(10'000);  // Room for two.
  const auto has = [&](uint8_t key) { return !memo.Use({key}, {}).empty(); };
  memo.Add({1}, /*owner_id=*/1, scores, {});
  memo.Add({2}, /*owner_id=*/1, scores, {});
  EXPECT_TRUE(has(1));
  memo.Add({3}, /*owner_id=*/2, scores, {});
  EXPECT_FALSE(has(2));
  EXPECT_TRUE(has(1));
  memo.ForgetOwner(1);
  EXPECT_FALSE(has(1));
  EXPECT_TRUE(has(3));
}

}  // namespace
}  // namespace kvkeep
