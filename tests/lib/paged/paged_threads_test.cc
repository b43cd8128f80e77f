// A PagedCache used by several threads at once. Worth most under ThreadSanitizer.
#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

#include "kvkeep/paged_cache.h"
#include "lib/paged/toy_model.h"
#include "support/temp_dir.h"

namespace kvkeep::toy {
namespace {

TEST(PagedThreadsTest, AnswersEqualColdThroughLoadsResetsAndErasures) {
  const TempDir folder;
  PagedCacheOptions options = Options();
  options.threads = 2;
  options.tiers = {.ram_bytes = 8 * kRowBytes,
                   .disk_directory = folder.path() / "blocks",
                   .disk_bytes = 16 << 20,
                   .state_directory = folder.path() / "state"};
  const auto cache = Open(options);
  const std::vector<std::vector<float>> cold = {Cold(Count(150)), Cold(Count(150, 1))};
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int turn = 0; turn < 12; ++turn) {
        EXPECT_EQ(Ask(*cache, Count(150, turn % 2)).outputs, cold[turn % 2]);
        if (turn % 4 == 1) {
          EXPECT_TRUE(cache->Flush() && cache->ResetPrefixCache());
        }
        if (turn == 8) {
          EXPECT_TRUE(cache->Erase(""));
        }
      }
    });
  }
  threads.clear();
  EXPECT_EQ(cache->stats().value().held_bytes, 0);
}

TEST(PagedThreadsTest, ClosingEndsOtherThreadsCallsWithAnError) {
  const auto cache = Open();
  std::atomic<int> calls = 0;
  const std::jthread caller([&] {
    Status freed;
    for (; freed; ++calls) {
      freed = cache->Allocate(Count(20)).and_then(
          [&](const Allocation& allocation) { return cache->Free(allocation.id); });
    }
    EXPECT_EQ(freed.error().code, ErrorCode::kUnavailable);
  });
  while (calls < 10) std::this_thread::yield();
  cache->Close();
}

}  // namespace
}  // namespace kvkeep::toy
