#include "server/llama/block_rating.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>

namespace kvkeep {
namespace {

// Rating holds up every request, and more layers choose little better.
constexpr size_t kMaxRatedLayers = 8;
constexpr int32_t kTokensPerCounted = 4;

// The layers that see furthest are those that can use an old block.
int32_t FurthestGroup(const Layout& layout) {
  const auto reach = [](const LayerGroup& group) {
    return group.span.kind == AttentionSpan::Kind::kFull ? INT32_MAX : group.span.tokens;
  };
  const std::vector<LayerGroup>& groups = layout.groups();
  return static_cast<int32_t>(std::ranges::max_element(groups, {}, reach) - groups.begin());
}

// Spread evenly over the group.
std::vector<size_t> RatedLayers(const Layout& layout, int32_t group) {
  std::vector<size_t> all;
  for (size_t layer = 0; layer < layout.layers().size(); ++layer) {
    if (layout.layers()[layer].group == group) all.push_back(layer);
  }
  std::vector<size_t> rated(std::min(all.size(), kMaxRatedLayers));
  for (size_t i = 0; i < rated.size(); ++i) {
    rated[i] = all[(2 * i + 1) * all.size() / (2 * rated.size())];
  }
  return rated;
}

// Lowers each score by the standard deviations that its measure lies above the mean.
void FavourLow(std::span<const double> measures, std::span<double> scores) {
  const auto count = static_cast<double>(measures.size());
  const double mean = std::accumulate(measures.begin(), measures.end(), 0.0) / count;
  double squares = 0;
  for (const double measure : measures) squares += (measure - mean) * (measure - mean);
  if (squares == 0) return;
  const double deviation = std::sqrt(squares / count);
  for (size_t i = 0; i < scores.size(); ++i) scores[i] -= (measures[i] - mean) / deviation;
}

// `values` is [token][dimension].
void ScoreHead(std::span<const float> values, std::span<double> scores) {
  const size_t dim = values.size() / scores.size();
  const auto dot = [&](size_t token, const float* other) {
    return std::inner_product(other, other + dim, &values[token * dim], 0.0F);
  };
  std::vector<double> lengths(scores.size());
  std::vector<float> direction(dim);  // The sum of the unit vectors.
  for (size_t token = 0; token < scores.size(); ++token) {
    const float length = std::max(std::sqrt(dot(token, &values[token * dim])), 1e-12F);
    lengths[token] = length;
    for (size_t i = 0; i < dim; ++i) direction[i] += values[token * dim + i] / length;
  }
  std::vector<double> likeness(scores.size());
  for (size_t token = 0; token < scores.size(); ++token) {
    likeness[token] = dot(token, direction.data()) / lengths[token];
  }
  FavourLow(likeness, scores);
  FavourLow(lengths, scores);
}

}  // namespace

std::vector<float> RateByValues(const Layout& layout, std::span<const PageTable> page_tables,
                                std::span<const kernels::PagedLayer> layers) {
  const int32_t group = FurthestGroup(layout);
  const PageTable pages = page_tables[group];
  const int32_t block_tokens = layout.block_tokens();
  std::vector<int32_t> positions;
  for (int32_t position = 0; position < std::ssize(pages) * block_tokens; ++position) {
    if (pages[position / block_tokens] != nullptr) positions.push_back(position);
  }
  std::vector<float> ratings(pages.size(), -std::numeric_limits<float>::infinity());
  if (positions.empty()) return ratings;

  std::vector<double> scores(positions.size());
  std::vector<float> values;
  for (const size_t index : RatedLayers(layout, group)) {
    const kernels::PagedLayer& layer = layers[index];
    values.resize(positions.size() * layer.value_dim);
    for (int32_t head = 0; head < layer.kv_heads; ++head) {
      for (size_t token = 0; token < positions.size(); ++token) {
        kernels::ReadValues(layer, pages, positions[token], head, &values[token * layer.value_dim]);
      }
      ScoreHead(values, scores);
    }
  }
  for (size_t first = 0; first < positions.size(); first += block_tokens) {
    const std::span block = std::span(scores).subspan(first, block_tokens);
    std::ranges::sort(block);
    const std::span best = block.last(block_tokens / kTokensPerCounted);
    ratings[positions[first] / block_tokens] =
        static_cast<float>(std::accumulate(best.begin(), best.end(), 0.0));
  }
  return ratings;
}

}  // namespace kvkeep
