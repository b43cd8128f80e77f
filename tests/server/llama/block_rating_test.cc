#include "server/llama/block_rating.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "lib/memory/buffer.h"
#include "lib/team/team.h"

namespace kvkeep {
namespace {

using testing::Each;
using testing::Le;

constexpr int32_t kRatedBlocks = 8;
constexpr int32_t kRatedDim = 32;

// One layer whose values are all much alike, until a test changes some.
class BlockRating : public testing::Test {
 protected:
  BlockRating() {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    for (float& value : values) value = 1 + static_cast<float>(random() % 100) / 1000;
    for (int32_t i = 0; i < kRatedBlocks; ++i) {
      pages.push_back(&blocks.bytes()[i * layout.RowBytes()]);
    }
  }

  void ScaleFirstTokens(int32_t block, float factor) {
    for (float& value :
         std::span(values).subspan(size_t{16} * block * kRatedDim, size_t{4} * kRatedDim)) {
      value *= factor;
    }
  }

  std::vector<float> Rate(const std::vector<int32_t>& holes = {}) {
    const kernels::PagedLayer layer{
        .block_tokens = 16, .kv_heads = 1, .key_dim = kRatedDim, .value_dim = kRatedDim};
    const kernels::PagedSequence whole{.pages = pages, .tokens = 16 * kRatedBlocks};
    kernels::Team team(1);
    kernels::AppendValues(layer, {&whole, 1}, {values.data(), kRatedDim, kRatedDim}, team);
    std::vector<std::byte*> kept = pages;
    for (const int32_t hole : holes) kept[hole] = nullptr;
    const PageTable table = kept;
    return RateByValues(layout, {&table, 1}, {&layer, 1});
  }

  const Layout layout =
      Layout::Create({{.kv_heads = 1, .key_dim = kRatedDim, .value_dim = kRatedDim}}).value();
  const kernels::Buffer blocks{kRatedBlocks * layout.RowBytes()};
  std::vector<std::byte*> pages;
  std::vector<float> values = std::vector<float>(size_t{kRatedBlocks} * 16 * kRatedDim);
};

TEST_F(BlockRating, FavoursValuesThatPointAwayOrAreShort) {
  ScaleFirstTokens(2, -1);
  ScaleFirstTokens(5, 0.1F);
  ScaleFirstTokens(6, 1.5F);
  const std::vector<float> ratings = Rate({3});
  for (const int32_t plain : {0, 1, 4, 6, 7}) {
    EXPECT_LT(ratings[plain], std::min(ratings[2], ratings[5]) / 2) << plain;
    EXPECT_GT(ratings[plain], ratings[3]) << plain;
  }
}

TEST_F(BlockRating, GivesNumbersForZerosAndForNothingButHoles) {
  std::ranges::fill(values, 0.0F);
  EXPECT_THAT(Rate(), Each(0));
  EXPECT_THAT(Rate({0, 1, 2, 3, 4, 5, 6, 7}), Each(Le(0)));
}

}  // namespace
}  // namespace kvkeep
