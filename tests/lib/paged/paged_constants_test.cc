#include <gtest/gtest.h>

#include <chrono>
#include <string>
#include <vector>

#include "kvkeep/calibration.h"
#include "lib/paged/toy_model.h"
#include "support/temp_dir.h"

namespace kvkeep::toy {
namespace {

constexpr KvFormat kInt4{KvType::kInt4, KvType::kInt4};

TEST(PagedConstantsTest, ACacheTakesTheConstantsOfTheBlocksOnDisk) {
  const TempDir folder;
  PagedCacheOptions options = Options();
  options.kv_constants = ConstantsAround(1);
  const std::vector<float> other = Ask(*Open(options, kInt4), Count(140)).outputs;
  options.kv_constants = ConstantsAround(0);
  const std::vector<float> cold = Ask(*Open(options, kInt4), Count(140)).outputs;
  ASSERT_NE(cold, other);

  options.tiers = {.disk_directory = folder.path() / "blocks",
                   .disk_bytes = 16 << 20,
                   .state_directory = folder.path() / "state",
                   .timeout = std::chrono::seconds(20)};
  Ask(*Open(options, kInt4), Count(100));
  options.kv_constants = ConstantsAround(1);
  const Answer again = Ask(*Open(options, kInt4), Count(140));
  EXPECT_EQ(again.allocation.cached_tokens, 96);
  EXPECT_EQ(again.outputs, cold);

  options.kv_constants.clear();
  EXPECT_EQ(Ask(*Open(options, kInt4), Count(140)).allocation.cached_tokens, 0);
}

TEST(PagedConstantsTest, DamagedConstantsAreRefusedWhereTheyAreNeeded) {
  PagedCacheOptions options = Options();
  options.kv_constants = ConstantsAround(0) + "!";
  EXPECT_EQ(PagedCache::Create(MakeLayout(kInt4), options).error().code,
            ErrorCode::kInvalidArgument);
  EXPECT_EQ(Ask(*Open(options), Count(50)).outputs, Cold(Count(50)));
}

TEST(PagedConstantsTest, NoSequenceOutgrowsTheTablesOfItsConstants) {
  LayerShape sliding = MakeLayout(kInt4).layers().back().shape;
  PagedCacheOptions options = Options();
  options.kv_constants = ConstantsAround(0);
  const auto cache =
      PagedCache::Create(Layout::Create({sliding, sliding}).value(), options).value();
  EXPECT_EQ(cache->Allocate(Count((1 << 21) + 1)).error().message,
            "a sequence may have up to 2097152 tokens");
  EXPECT_TRUE(cache->Allocate(Count(100'000)));
}

}  // namespace
}  // namespace kvkeep::toy
