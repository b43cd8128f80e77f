#include "tools/replay/simulation/miniature.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace kvkeep::sim {
namespace {

constexpr double kMaxRatioError = 0.05;

// The fewest pages for each group that keep the ratios of their sizes.
std::vector<int32_t> PagesOfGroups(const Layout& real) {
  const auto smallest_bytes = static_cast<double>(
      std::ranges::min(real.groups(), {}, &LayerGroup::block_bytes).block_bytes);
  for (int32_t fewest = 1;; ++fewest) {
    std::vector<int32_t> pages;
    for (const LayerGroup& group : real.groups()) {
      const double exact = fewest * static_cast<double>(group.block_bytes) / smallest_bytes;
      if (std::abs(std::round(exact) / exact - 1) > kMaxRatioError) break;
      pages.push_back(static_cast<int32_t>(std::lround(exact)));
    }
    if (pages.size() == real.groups().size()) return pages;
  }
}

Layout StandInFor(const Layout& real) {
  // A head's keys and values, at two bytes each, then fill a page.
  const auto dim = static_cast<int32_t>(kBlockAlignmentBytes / real.block_tokens() / 4);
  std::vector<LayerShape> layers;
  for (const int32_t pages : PagesOfGroups(real)) {
    layers.push_back({.kv_heads = pages,
                      .key_dim = dim,
                      .value_dim = dim,
                      .span = real.groups()[layers.size()].span});
  }
  return Layout::Create(layers, real.block_tokens()).value();
}

}  // namespace

Miniature::Miniature(const Deployment& deployment)
    : layout_(StandInFor(deployment.layout)),
      pool_row_bytes_(deployment.pool_row_bytes),
      tier_row_bytes_(deployment.layout.RowBytes()) {}

int64_t Miniature::Scale(int64_t bytes, int64_t row_bytes) const {
  const double rows = static_cast<double>(bytes) / static_cast<double>(row_bytes);
  return std::llround(std::min(rows * static_cast<double>(layout_.RowBytes()), 0x1p56));
}

}  // namespace kvkeep::sim
