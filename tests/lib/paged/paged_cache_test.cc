#include "kvkeep/paged_cache.h"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "lib/paged/toy_model.h"

namespace kvkeep::toy {
namespace {

using Parts = std::vector<StepPart>;

TEST(PagedCacheTest, AHitGivesTheBitsOfAColdRun) {
  const auto cache = Open();
  EXPECT_EQ(Ask(*cache, Count(100)).allocation.cached_tokens, 0);
  const Answer longer = Ask(*cache, Count(130));
  EXPECT_EQ(longer.allocation.cached_tokens, 96);
  EXPECT_EQ(longer.outputs, Cold(Count(130)));
  EXPECT_NE(longer.outputs, Cold(Count(129, 1)));
}

TEST(PagedCacheTest, TheLastTokenIsAlwaysLeftToCompute) {
  const auto cache = Open();
  Ask(*cache, Count(64));
  EXPECT_EQ(Ask(*cache, Count(64)).allocation.cached_tokens, 48);
}

TEST(PagedCacheTest, ChunksBatchesAndThreadsChangeNoBit) {
  PagedCacheOptions options = Options();
  options.threads = 3;
  const auto cache = Open(options);
  const SequenceId other = cache->Allocate(Count(600, 7)).value().id;
  const SequenceId id = cache->Allocate(Count(300)).value().id;
  Forward(*cache, {{id, 17}});
  Forward(*cache, {{id, 200}, {other, 550}});
  EXPECT_EQ(cache->Length(id).value().computed_tokens, 217);
  EXPECT_EQ(Forward(*cache, {{other}, {id}}), Cold(Count(300)));
}

TEST(PagedCacheTest, ForksShareBlocksAndNotWrites) {
  const auto cache = Open();
  const SequenceId parent = cache->Allocate(Count(20)).value().id;
  Forward(*cache, {{parent}});
  const SequenceId fork = cache->Fork(parent).value();
  EXPECT_EQ(cache->stats().value().held_bytes, 2 * kRowBytes);

  ASSERT_TRUE(cache->Extend(parent, Count(2, 20)));
  ASSERT_TRUE(cache->Extend(fork, Count(1, 99)));
  Forward(*cache, {{parent, 1}, {fork}});
  EXPECT_EQ(cache->stats().value().held_bytes, 3 * kRowBytes);
  EXPECT_EQ(Forward(*cache, {{parent}}), Cold(Count(22)));
}

TEST(PagedCacheTest, AStepThatDoesNotFitReservesNothing) {
  PagedCacheOptions options = Options();
  options.kv_cache_bytes = 3 * kRowBytes;
  const auto cache = Open(options);
  const SequenceId first = cache->Allocate(Count(32)).value().id;
  const SequenceId second = cache->Allocate(Count(32, 50)).value().id;
  EXPECT_EQ(cache->BeginStep(Parts{{first}, {second}}).error().code, ErrorCode::kOverloaded);
  EXPECT_EQ(cache->stats().value().held_bytes, 0);
  EXPECT_EQ(Forward(*cache, {{second}}), Cold(Count(32, 50)));

  ASSERT_TRUE(cache->Extend(second, Count(100)));
  EXPECT_EQ(cache->BeginStep(Parts{{second}}).error().code, ErrorCode::kContextLengthExceeded);
  EXPECT_EQ(cache->Allocate(Count(49)).error().code, ErrorCode::kContextLengthExceeded);
}

TEST(PagedCacheTest, AStepThatIsDroppedLeavesNothing) {
  const auto cache = Open();
  const SequenceId id = cache->Allocate(Count(50)).value().id;
  {
    PagedStep step = cache->BeginStep(Parts{{id}}).value();
    EXPECT_EQ(step.Commit().error().message, "layer 0 has not been appended in this step");
    RunLayers(step);
  }
  EXPECT_EQ(cache->stats().value().free_bytes, Options().kv_cache_bytes);
  EXPECT_EQ(Forward(*cache, {{id}}), Cold(Count(50)));
}

TEST(PagedCacheTest, PagesWrittenThroughThePageTablesAloneAreCommittedAndHit) {
  const auto cache = Open();
  PagedStep step = cache->BeginStep(Parts{{cache->Allocate(Count(50)).value().id}}).value();
  EXPECT_TRUE(step.parts().at(0).page_tables.empty());
  EXPECT_FALSE(step.Commit());
  for (const PageTable table : step.sequences()[0].page_tables) table[2][0] = std::byte{7};
  EXPECT_TRUE(step.Commit());

  const Allocation again = cache->Allocate(Count(50)).value();
  EXPECT_EQ(again.cached_tokens, 48);
  const PagedStep next = cache->BeginStep(Parts{{again.id}}).value();
  EXPECT_EQ(next.sequences()[0].page_tables[0][2][0], std::byte{7});
}

TEST(PagedCacheTest, AFailedCallDoesNotPassForAWriteThroughThePageTables) {
  const auto cache = Open();
  const SequenceId id = cache->Allocate(Count(50)).value().id;
  const auto commits_after = [&](const auto& call) {
    PagedStep step = cache->BeginStep(Parts{{id}}).value();
    EXPECT_EQ(step.sequences().size(), 1);
    call(step);
    return step.Commit().has_value();
  };
  EXPECT_FALSE(commits_after([](PagedStep& step) { EXPECT_FALSE(step.Append(0, {})); }));
  EXPECT_FALSE(commits_after([](PagedStep& step) { EXPECT_FALSE(step.MapLayer(2)); }));
  EXPECT_FALSE(commits_after([](PagedStep& step) { EXPECT_FALSE(step.Attend(0, {}, {})); }));
  EXPECT_TRUE(commits_after([](PagedStep& /*step*/) {}));
}

TEST(PagedCacheTest, AMappedLayerMayStandBesideAnAppendedOne) {
  const auto cache = Open();
  const SequenceId id = cache->Allocate(Count(50)).value().id;
  PagedStep step = cache->BeginStep(Parts{{id}}).value();
  const std::vector<float> rows = Embed(step);
  const InputTensor input{.data = rows.data(), .rows = 50, .heads = 2, .dim = kDim};
  ASSERT_TRUE(step.Append(0, input, input));
  EXPECT_EQ(step.MapLayer(2).error().message, "layer must be from 0 to 1, not 2");
  EXPECT_EQ(step.Commit().error().message, "layer 1 has not been appended in this step");
  EXPECT_EQ(step.MapLayer(1).value().at(0).at(3).data(), step.sequences()[0].page_tables[1][3]);
  EXPECT_TRUE(step.Commit());
  EXPECT_EQ(cache->Length(id).value().computed_tokens, 50);
}

TEST(PagedCacheTest, ASequenceInAStepCanOnlyBeFreed) {
  const auto cache = Open();
  const SequenceId id = cache->Allocate(Count(50)).value().id;
  PagedStep step = cache->BeginStep(Parts{{id}}).value();
  EXPECT_FALSE(cache->Extend(id, Count(1)));
  EXPECT_FALSE(cache->Fork(id));
  EXPECT_FALSE(cache->BeginStep(Parts{{id}}));

  ASSERT_TRUE(cache->Free(id));
  EXPECT_FALSE(cache->Free(id));
  PagedStep moved = std::move(step);
  EXPECT_EQ(RunLayers(moved), Cold(Count(50)));
  ASSERT_TRUE(moved.Commit());
  EXPECT_EQ(moved.Commit().error().message, "the step has ended");
  EXPECT_EQ(cache->stats().value().held_bytes, 0);
}

TEST(PagedCacheTest, RefusesStepsThatCannotBe) {
  const auto cache = Open();
  const SequenceId id = cache->Allocate(Count(5)).value().id;
  for (const Parts& parts :
       {Parts{}, Parts{{id, 6}}, Parts{{id, -1}}, Parts{{id, 1}, {id, 1}}, Parts{{SequenceId{}}}}) {
    EXPECT_EQ(cache->BeginStep(parts).error().code, ErrorCode::kInvalidArgument);
  }
  Forward(*cache, {{id}});
  EXPECT_FALSE(cache->BeginStep(Parts{{id}}));
}

TEST(PagedCacheTest, AStepMayOutliveItsCache) {
  auto cache = Open();
  PagedStep step = cache->BeginStep(Parts{{cache->Allocate(Count(5)).value().id}}).value();
  cache.reset();
  EXPECT_TRUE(step.sequences().empty());
  EXPECT_EQ(step.Commit().error().code, ErrorCode::kUnavailable);
}

}  // namespace
}  // namespace kvkeep::toy
