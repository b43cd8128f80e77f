#include "kvkeep/layout.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <vector>

namespace kvkeep {
namespace {

using Kind = AttentionSpan::Kind;
using testing::HasSubstr;

constexpr LayerShape kSmolLayer{.kv_heads = 3, .key_dim = 64, .value_dim = 64};

LayerShape WithSpan(Kind kind, int32_t tokens) {
  LayerShape layer = kSmolLayer;
  layer.span = {kind, tokens};
  return layer;
}

TEST(Layout, SizesAModelWithOneGroup) {
  const Layout layout = Layout::Create(std::vector(30, kSmolLayer)).value();
  ASSERT_EQ(layout.groups().size(), 1);
  EXPECT_EQ(layout.groups()[0].block_bytes, 16 * 23040);
  EXPECT_EQ(layout.layers()[29].offset_bytes, 29 * 16 * 768);
  EXPECT_EQ(layout.TokensThatFit(int64_t{4096} * 23040), 4096);
  EXPECT_EQ(layout.TokensThatFit(int64_t{4096} * 23040 - 1), 4080);
}

TEST(Layout, LatentAttentionStoresOnlyKeys) {
  const LayerShape layer{.kv_heads = 1, .key_dim = 576, .value_dim = 512, .value_in_key = true};
  EXPECT_EQ(61 * layer.bytes_per_token(), 70272);
}

TEST(Layout, CountsOneStateForASequenceOfAnyLength) {
  const Layout hybrid = Layout::Create({kSmolLayer}, 16, {100, 5000}).value();
  EXPECT_EQ(hybrid.state_layers()[1].offset_bytes, 128);
  EXPECT_EQ(hybrid.PeakBytes(33, 1), 8192 + 3 * 16 * 768);
  EXPECT_EQ(hybrid.TokensThatFit(8192 + 3 * 16 * 768), 48);

  const Layout recurrent = Layout::Create({}, 16, {100, 5000}).value();
  EXPECT_EQ(recurrent.LongestSequence(8192, 512, 1 << 20), 1 << 20);
  EXPECT_EQ(recurrent.LongestSequence(8191, 512, 1 << 20), 0);
}

TEST(Layout, CutsALargeStateIntoBlocksThatEveryTierTakes) {
  constexpr int64_t kMib = 1 << 20;
  const Layout layout = Layout::Create({}, 16, std::vector(48, 3 * kMib)).value();
  EXPECT_THAT(layout.state_groups(), testing::ElementsAre(126 * kMib, 18 * kMib));
  EXPECT_EQ(layout.state_layers()[43].offset_bytes, 3 * kMib);
  for (const int64_t bytes : {int64_t{0}, kMaxStateBlockBytes + 1}) {
    EXPECT_THAT(Layout::Create({}, 16, {64, bytes}).error().message, HasSubstr("layer 1"));
  }
}

TEST(Layout, GroupsLayersBySpan) {
  const LayerShape sliding = WithSpan(Kind::kSliding, 64);
  const Layout layout = Layout::Create({sliding, kSmolLayer, sliding}).value();
  ASSERT_EQ(layout.groups().size(), 2);
  EXPECT_EQ(layout.groups()[0].block_bytes, 2 * layout.groups()[1].block_bytes);
  EXPECT_EQ(layout.layers()[2].group, 0);
  EXPECT_EQ(layout.layers()[2].offset_bytes, 16 * 768);
}

TEST(Layout, PeakBytesBoundsEveryStep) {
  for (const Kind kind : {Kind::kSliding, Kind::kChunked}) {
    for (const int32_t window : {1, 2, 16, 17, 100}) {
      for (const int32_t step : {1, 15, 16, 33}) {
        const Layout layout = Layout::Create({WithSpan(kind, window)}).value();
        const LayerGroup& group = layout.groups()[0];
        int64_t most = 0;
        for (int32_t first = 0; first < 2000; ++first) {
          most = std::max<int64_t>(
              most, layout.BlocksFor(first + step) - group.span.FirstVisible(first) / 16);
        }
        const int64_t peak = layout.PeakBytes(4000, step) / group.block_bytes;
        EXPECT_TRUE(peak == most || (kind == Kind::kChunked && peak == most + 1))
            << "window " << window << ", step " << step;
      }
    }
  }
}

TEST(Layout, AWindowLetsASequenceOutgrowThePool) {
  const Layout full = Layout::Create({kSmolLayer}).value();
  const Layout sliding = Layout::Create({WithSpan(Kind::kSliding, 64)}).value();
  const int64_t budget = 10 * full.groups()[0].block_bytes;
  EXPECT_EQ(full.LongestSequence(budget, 32, 8192), 160);
  EXPECT_EQ(full.LongestSequence(budget, 32, 100), 100);
  EXPECT_EQ(full.LongestSequence(100, 32, 8192), 0);
  EXPECT_EQ(sliding.LongestSequence(budget, 32, 8192), 8192);
  EXPECT_EQ(sliding.LongestSequence(budget, 512, 8192), 160);
}

TEST(Layout, RefusesWhatItCannotHold) {
  EXPECT_THAT(Layout::Create({kSmolLayer}, 24).error().message, HasSubstr("block size"));
  EXPECT_THAT(Layout::Create({}).error().message, HasSubstr("no attention layer"));
  EXPECT_THAT(Layout::Create({kSmolLayer, WithSpan(Kind::kSliding, 0)}).error().message,
              HasSubstr("layer 1"));
}

}  // namespace
}  // namespace kvkeep
