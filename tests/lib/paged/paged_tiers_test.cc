#include <gtest/gtest.h>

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
