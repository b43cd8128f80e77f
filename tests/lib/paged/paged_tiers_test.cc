#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "kvkeep/paged_cache.h"
#include "lib/paged/toy_model.h"
#include "support/temp_dir.h"

namespace kvkeep::toy {
namespace {

using ByTier = std::map<std::string, int32_t>;

class PagedTiersTest : public testing::Test {
 protected:
  PagedTiersTest() {
    options_.tiers = {.disk_directory = folder_.path() / "blocks",
                      .disk_bytes = 16 << 20,
                      .state_directory = folder_.path() / "state",
                      .timeout = std::chrono::seconds(20)};
  }

  TempDir folder_;
  PagedCacheOptions options_ = Options();
};

TEST_F(PagedTiersTest, DiskOutlivesTheCacheForTheSameModelOnly) {
  Ask(*Open(options_), Count(100));
  PagedCacheOptions other = options_;
  other.model_identity = "another";
  EXPECT_EQ(Ask(*Open(other), Count(100)).allocation.cached_tokens, 0);

  const Answer again = Ask(*Open(options_), Count(100));
  EXPECT_EQ(again.allocation.restored_tokens, (ByTier{{"disk", 96}}));
  EXPECT_EQ(again.outputs, Cold(Count(100)));
}

TEST_F(PagedTiersTest, WhatThePoolEvictsComesBackFromRam) {
  options_.kv_cache_bytes = 8 * kRowBytes;
  options_.tiers = {.ram_bytes = 1 << 20, .state_directory = folder_.path()};
  const auto cache = Open(options_);
  Ask(*cache, Count(100));
  Ask(*cache, Count(128, 500));
  const Answer again = Ask(*cache, Count(100));
  EXPECT_EQ(again.allocation.restored_tokens, (ByTier{{"ram", 96}}));
  EXPECT_EQ(again.outputs, Cold(Count(100)));
}

// A kernel of the caller's own, which fills a position's bytes with a number of its own.
// Checks every position that is in view, and commits. Returns how many it checked.
int32_t RunOwnKernel(PagedCache& cache, SequenceId id) {
  PagedStep step = cache.BeginStep(std::vector<StepPart>{{id}}).value();
  const int32_t first = step.parts()[0].first_position;
  int32_t checked = 0;
  for (int32_t layer = 0; layer < 2; ++layer) {
    EXPECT_EQ(step.Commit().error().message,
              "layer " + std::to_string(layer) + " has not been appended in this step");
    const LayerPages pages = step.MapLayer(layer).value().at(0);
    for (int32_t position = 0; position < first + step.rows(); ++position) {
      const std::span<std::byte> page = pages.at(position / 16);
      if (page.empty()) continue;
      const std::span<std::byte> own =
          page.subspan(position % 16 * page.size() / 16, page.size() / 16);
      const auto value = static_cast<std::byte>(position + layer + 1);
      if (position >= first) std::ranges::fill(own, value);
      EXPECT_EQ(std::ranges::count(own, value), own.size()) << layer << ' ' << position;
      ++checked;
    }
  }
  EXPECT_TRUE(step.Commit());
  EXPECT_EQ(step.MapLayer(0).error().message, "the step has ended");
  return checked;
}

TEST_F(PagedTiersTest, PagesThatAKernelOfOnesOwnWroteAreHitAndRestored) {
  for (const KvType type : {KvType::kF16, KvType::kInt4}) {
    auto cache = Open(options_, {type, type});
    EXPECT_EQ(RunOwnKernel(*cache, cache->Allocate(Count(100)).value().id), 200);
    for (const ByTier& restored : {ByTier{}, ByTier{{"disk", 96}}}) {
      const Allocation again = cache->Allocate(Count(100)).value();
      EXPECT_EQ(again.cached_tokens, 96);
      EXPECT_EQ(again.restored_tokens, restored);
      // The sliding layer has only the blocks from position 48 on.
      EXPECT_EQ(RunOwnKernel(*cache, again.id), 100 + 52);
      cache->Close();
      cache = Open(options_, {type, type});
    }
  }
}

TEST_F(PagedTiersTest, TenantsAndSaltsShareNothing) {
  const auto cache = Open(options_);
  Ask(*cache, Count(100), {"a", "bc"});
  EXPECT_EQ(Ask(*cache, Count(100), {"ab", "c"}).allocation.cached_tokens, 0);
  EXPECT_EQ(Ask(*cache, Count(100), {"a", ""}).allocation.cached_tokens, 0);
  EXPECT_EQ(Ask(*cache, Count(100), {"a", "bc"}).allocation.cached_tokens, 96);
}

TEST_F(PagedTiersTest, AnErasureReachesTheDiskAndSequencesUnderWay) {
  auto cache = Open(options_);
  Ask(*cache, Count(100), {"a"});
  Ask(*cache, Count(100), {"b"});
  ASSERT_TRUE(cache->Flush());
  const SequenceId under_way = cache->Allocate(Count(140), {"a"}).value().id;
  EXPECT_EQ(cache->Erase("a").value().erased_tiers, (std::vector<std::string>{"pool", "disk"}));
  EXPECT_EQ(Forward(*cache, {{under_way}}), Cold(Count(140)));

  cache->Close();
  cache = Open(options_);
  EXPECT_EQ(Ask(*cache, Count(140), {"a"}).allocation.cached_tokens, 0);
  EXPECT_EQ(Ask(*cache, Count(100), {"b"}).allocation.cached_tokens, 96);
}

TEST_F(PagedTiersTest, FlushSaysWhichTierIsBehind) {
  options_.tiers.disk_write_bytes_per_second = 1;
  const auto cache = Open(options_);
  Ask(*cache, Count(100));
  EXPECT_TRUE(cache->Flush(std::chrono::milliseconds(1)).error().message.starts_with("the disk"));
}

}  // namespace
}  // namespace kvkeep::toy
