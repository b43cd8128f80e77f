#include "lib/attention/kv_constants.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "lib/attention/kv_transform.h"

namespace kvkeep::kernels {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kConstantsHeader = "kvkeep constants 1\n";

// Calls `visit` on each array, in the order in which they are stored.
template <typename Layer, typename Visit>
void ForEachArray(Layer& layer, const Visit& visit) {
  visit(layer.pairs);
  visit(layer.frequencies);
  visit(layer.key_means);
  visit(layer.key_scales);
  visit(layer.value_means);
  visit(layer.value_scales);
}

LayerConstants SizedFor(const LayerShape& shape) {
  const std::vector<float> keys(static_cast<size_t>(shape.kv_heads) * shape.key_dim);
  const std::vector<float> values(shape.value_in_key ? 0 : shape.kv_heads * shape.value_dim);
  return {std::vector<int32_t>(shape.key_dim),
          std::vector<float>(shape.key_dim / 2),
          keys,
          keys,
          values,
          values};
}

// The bounds keep every transformed vector finite.
bool AreUsable(const LayerConstants& layer) {
  std::vector<int32_t> sorted = layer.pairs;
  std::ranges::sort(sorted);
  std::vector<int32_t> channels(sorted.size());
  std::iota(channels.begin(), channels.end(), 0);
  const auto bounded = [](float x) { return std::abs(x) <= 0x1p20F; };
  const auto scale = [&](float x) { return bounded(x) && x >= 0x1p-20F; };
  return sorted == channels && std::ranges::all_of(layer.frequencies, bounded) &&
         std::ranges::all_of(layer.key_means, bounded) &&
         std::ranges::all_of(layer.value_means, bounded) &&
         std::ranges::all_of(layer.key_scales, scale) &&
         std::ranges::all_of(layer.value_scales, scale);
}

// Taken at the middle of each tile and scaled by TileGain, which gives their mean over the tile.
std::vector<float> MakeCosSin(const std::vector<float>& frequencies, int32_t max_tokens) {
  const auto dim = static_cast<int32_t>(2 * frequencies.size());
  const int64_t runs = max_tokens / (kCosSinTiles * kTileTokens) + 1;
  std::vector<float> cos_sin(runs * dim * kCosSinTiles);
  for (int32_t row = 0; row < dim; row += 2) {
    const double frequency = frequencies[row / 2];
    const double gain = TileGain(frequency);
    for (int64_t position = 0; position < max_tokens; position += kTileTokens) {
      const double angle = frequency * (static_cast<double>(position) + (kTileTokens - 1) / 2.0);
      cos_sin[CosSinIndex(dim, position, row)] = static_cast<float>(gain * std::cos(angle));
      cos_sin[CosSinIndex(dim, position, row + 1)] = static_cast<float>(gain * std::sin(angle));
    }
  }
  return cos_sin;
}

}  // namespace

double TileGain(double frequency) {
  if (frequency == 0) return 1;
  return std::sin(frequency * kTileTokens / 2) / (kTileTokens * std::sin(frequency / 2));
}

std::string SerializeConstants(const std::vector<LayerConstants>& layers) {
  std::string bytes(kConstantsHeader);
  for (const LayerConstants& layer : layers) {
    ForEachArray(layer, [&](const auto& array) {
      bytes.append(reinterpret_cast<const char*>(array.data()), std::span(array).size_bytes());
    });
  }
  return bytes;
}

Result<KvTransforms> KvTransforms::Parse(std::string_view bytes, const Layout& layout,
                                         int32_t max_tokens) {
  if (!bytes.starts_with(kConstantsHeader)) {
    return Fail(ErrorCode::kUnsupported, "the KV constants are not in a format that is known");
  }
  size_t end = kConstantsHeader.size();
  KvTransforms transforms;
  for (const LayerPlacement& placement : layout.layers()) {
    ForEachArray(transforms.layers_.emplace_back(SizedFor(placement.shape)), [&](auto& array) {
      const size_t size = std::span(array).size_bytes();
      if (end <= bytes.size()) bytes.copy(reinterpret_cast<char*>(array.data()), size, end);
      end += size;
    });
  }
  if (end != bytes.size() || !std::ranges::all_of(transforms.layers_, AreUsable)) {
    return Fail(ErrorCode::kInvalidArgument, "the KV constants are damaged, or another model's");
  }
  for (const LayerConstants& layer : transforms.layers_) {
    std::vector<float>& cos_sin = transforms.cos_sin_[layer.frequencies];
    if (cos_sin.empty()) cos_sin = MakeCosSin(layer.frequencies, max_tokens);
  }
  return transforms;
}

PagedLayer KvTransforms::View(const Layout& layout, int32_t layer) const {
  const LayerPlacement& placement = layout.layers()[layer];
  PagedLayer view{.block_tokens = layout.block_tokens(),
                  .offset_bytes = placement.offset_bytes,
                  .kv_heads = placement.shape.kv_heads,
                  .key_dim = placement.shape.key_dim,
                  .value_dim = placement.shape.value_dim,
                  .value_in_key = placement.shape.value_in_key,
                  .format = placement.shape.format,
                  .first_offset_bytes = placement.first_offset_bytes};
  if (layers_.empty()) return view;
  const LayerConstants& constants = layers_[layer];
  view.transform = {.keys = {constants.key_means.data(), constants.key_scales.data()},
                    .values = {constants.value_means.data(), constants.value_scales.data()},
                    .pairs = constants.pairs.data(),
                    .cos_sin = cos_sin_.at(constants.frequencies).data()};
  return view;
}

}  // namespace kvkeep::kernels
