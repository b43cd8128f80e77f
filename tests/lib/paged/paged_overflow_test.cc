#include <gmock/gmock.h>

#include <chrono>
#include <cmath>
#include <vector>

#include "lib/paged/toy_model.h"
#include "support/temp_dir.h"

namespace kvkeep::toy {
namespace {

using testing::HasSubstr;

// Commits one step of Count(40, 500), in which one element of position 33 is `element`, and then of
// Count(40). Expects the second's outputs to be as they are alone.
Status CommitWith(PagedCache& cache, float element, bool in_keys) {
  const SequenceId first = cache.Allocate(Count(40, 500)).value().id;
  const SequenceId second = cache.Allocate(Count(40)).value().id;
  PagedStep step = cache.BeginStep(std::vector<StepPart>{{first}, {second}}).value();
  std::vector<float> hidden = Embed(step);
  for (int32_t layer = 0; layer < 2; ++layer) {
    std::vector<float> changed = hidden;
    if (layer == 1) changed[2 * kDim * 33 + kDim + 5] = element;
    const InputTensor plain{.data = hidden.data(), .rows = 80, .heads = 2, .dim = kDim};
    const InputTensor other{.data = changed.data(), .rows = 80, .heads = 2, .dim = kDim};
    std::vector<float> outputs(hidden.size());
    EXPECT_TRUE(step.Append(layer, in_keys ? other : plain, in_keys ? plain : other));
    EXPECT_TRUE(
        step.Attend(layer, other, {.data = outputs.data(), .rows = 80, .heads = 2, .dim = kDim}));
    hidden = outputs;
  }
  EXPECT_EQ(std::vector(hidden.end() - 2 * kDim, hidden.end()),
            Cold(Count(40), cache.layout().layers()[0].shape.format));
  Status committed = step.Commit();
  EXPECT_EQ(cache.Length(first).value().computed_tokens, committed ? 40 : 0);
  EXPECT_EQ(cache.Length(second).value().computed_tokens, 40);
  EXPECT_TRUE(cache.Free(first) && cache.Free(second));
  EXPECT_EQ(cache.stats().value().held_bytes, 0);
  return committed;
}

TEST(PagedOverflow, LeavesOutOnlyThatSequenceInEveryFormat) {
  for (const KvType type : {KvType::kF16, KvType::kFp8, KvType::kInt8, KvType::kInt4}) {
    for (const bool in_keys : {true, false}) {
      for (const float element : {NAN, INFINITY, -INFINITY, 65520.0F, -1e30F}) {
        const auto cache = Open(Options(), {type, type});
        const Status committed = CommitWith(*cache, element, in_keys);
        ASSERT_FALSE(committed) << element;
        EXPECT_EQ(committed.error().code, ErrorCode::kUnsupported);
        EXPECT_THAT(committed.error().message,
                    HasSubstr("In part 0, the keys or values at position 33 overflow"));
        EXPECT_EQ(Ask(*cache, Count(40, 500)).allocation.cached_tokens, 0);
        EXPECT_EQ(Ask(*cache, Count(40)).allocation.cached_tokens, 32);
      }
      // It rounds to the largest half.
      EXPECT_TRUE(CommitWith(*Open(Options(), {type, type}), -65519, in_keys));
    }
  }
}

TEST(PagedOverflow, ReachesNoTier) {
  const TempDir folder;
  PagedCacheOptions options = Options();
  options.tiers = {.disk_directory = folder.path() / "blocks",
                   .disk_bytes = 16 << 20,
                   .state_directory = folder.path() / "state",
                   .timeout = std::chrono::seconds(20)};
  EXPECT_FALSE(CommitWith(*Open(options), NAN, /*in_keys=*/true));
  const auto cache = Open(options);
  EXPECT_EQ(Ask(*cache, Count(40, 500)).allocation.cached_tokens, 0);
  EXPECT_EQ(Ask(*cache, Count(40)).allocation.cached_tokens, 32);
}

TEST(PagedOverflow, CountsAVectorThatOnlyItsRotationTakesOutOfRange) {
  const std::vector<float> large(2 * kDim, 60'000);
  const InputTensor input{.data = large.data(), .rows = 1, .heads = 2, .dim = kDim};
  for (const KvType type : {KvType::kF16, KvType::kInt8}) {
    const auto cache = Open(Options(), {type, type});
    PagedStep step =
        cache->BeginStep(std::vector<StepPart>{{cache->Allocate(Count(1)).value().id}}).value();
    ASSERT_TRUE(step.Append(0, input, input) && step.Append(1, input, input));
    EXPECT_EQ(step.Commit().has_value(), type == KvType::kF16);
  }
}

TEST(PagedOverflow, IsRefusedAsASampleForCalibration) {
  KvCalibration calibration = KvCalibration::Create(MakeLayout(), std::vector<Rope>(2)).value();
  std::vector<float> rows(2 * kDim * 3);
  const InputTensor input{.data = rows.data(), .rows = 3, .heads = 2, .dim = kDim};
  EXPECT_TRUE(calibration.Add(0, 0, input, input, input));
  rows.back() = NAN;
  const Status added = calibration.Add(0, 0, input, input, input);
  ASSERT_FALSE(added);
  EXPECT_EQ(added.error().message, "keys are NaN, infinite or past 65504 in row 2");
}

}  // namespace
}  // namespace kvkeep::toy
