#include "kvkeep/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <ranges>

namespace kvkeep {
namespace {

constexpr int32_t kMinBlockTokens = 16;  // The kernels score 16 keys at a time.
constexpr int32_t kMaxBlockTokens = 256;
// Far beyond any model. With these, no size of a sequence overflows.
constexpr int32_t kMaxLayerExtent = 1 << 20;
constexpr int64_t kMaxTokenBytes = 1 << 30;
constexpr int32_t kMaxGroups = 256;  // A block's key has one byte for its group.
constexpr int64_t kStateAlignmentBytes = 64;

int64_t DivideUp(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

int64_t RoundUp(int64_t value, int64_t unit) { return DivideUp(value, unit) * unit; }

bool IsValid(const LayerShape& layer) {
  return std::min({layer.kv_heads, layer.key_dim, layer.value_dim}) > 0 &&
         std::max({layer.kv_heads, layer.key_dim, layer.value_dim}) <= kMaxLayerExtent &&
         (!layer.value_in_key || layer.value_dim <= layer.key_dim) &&
         (layer.span.kind == AttentionSpan::Kind::kFull) == (layer.span.tokens == 0) &&
         layer.span.tokens >= 0;
}

bool CanBeQuantised(const LayerShape& layer) {
  return layer.key_dim % kQuantisedDimMultiple == 0 &&
         layer.value_dim % kQuantisedDimMultiple == 0 &&
         std::max(layer.key_dim, layer.value_dim) <= kMaxQuantisedDim;
}

int64_t TokenBytes(const LayerShape& layer, KvFormat format) {
  return layer.kv_heads * (VectorBytes(format.keys, layer.key_dim) +
                           (layer.value_in_key ? 0 : VectorBytes(format.values, layer.value_dim)));
}

}  // namespace

int64_t LayerShape::bytes_per_token() const { return TokenBytes(*this, format); }

int64_t LayerShape::first_block_bytes_per_token() const { return TokenBytes(*this, KvFormat()); }

Result<Layout> Layout::Create(const std::vector<LayerShape>& layers, int32_t block_tokens,
                              const std::vector<int64_t>& state_bytes,
                              int64_t max_state_block_bytes) {
  if (block_tokens < kMinBlockTokens || block_tokens > kMaxBlockTokens ||
      !std::has_single_bit(static_cast<uint32_t>(block_tokens))) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("the block size must be 16, 32, 64, 128 or 256, not {}", block_tokens));
  }
  if (layers.empty() && state_bytes.empty()) {
    return Fail(ErrorCode::kInvalidArgument,
                "the model has no attention layer, and no recurrent one");
  }

  Layout layout;
  layout.block_tokens_ = block_tokens;
  std::vector<LayerGroup>& groups = layout.groups_;
  int64_t token_bytes = 0;
  for (LayerShape layer : layers) {
    if (IsValid(layer)) token_bytes += layer.first_block_bytes_per_token();
    if (!IsValid(layer) || token_bytes > kMaxTokenBytes) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("layer {} has an impossible shape", layout.layers_.size()));
    }
    if (layer.value_in_key) layer.format.values = layer.format.keys;
    if (layer.format.quantised() && !CanBeQuantised(layer)) {
      return Fail(
          ErrorCode::kUnsupported,
          fmt::format(
              "{} KV needs heads whose size is a multiple of {}, up to {}, but layer {} has "
              "keys of {} and values of {}",
              KvFormatName(layer.format), kQuantisedDimMultiple, kMaxQuantisedDim,
              layout.layers_.size(), layer.key_dim, layer.value_dim));
    }
    // Within a block, its group's layers lie one after another.
    auto group = std::ranges::find(groups, layer.span, &LayerGroup::span);
    if (group == groups.end()) group = groups.insert(group, {.span = layer.span});
    layout.layers_.push_back({.shape = layer,
                              .group = static_cast<int32_t>(group - groups.begin()),
                              .offset_bytes = group->block_bytes,
                              .first_offset_bytes = group->first_block_bytes});
    group->block_bytes += block_tokens * layer.bytes_per_token();
    group->first_block_bytes += block_tokens * layer.first_block_bytes_per_token();
  }
  for (LayerGroup& group : groups) {
    for (int64_t* bytes : {&group.block_bytes, &group.first_block_bytes}) {
      *bytes = RoundUp(*bytes, kBlockAlignmentBytes);
    }
  }
  const int64_t max_block_bytes = std::min(max_state_block_bytes, kMaxStateBlockBytes);
  if (Status placed = layout.PlaceState(state_bytes, max_block_bytes); !placed) {
    return Fail(placed.error());
  }
  if (layout.num_groups() > kMaxGroups) {
    return Fail(ErrorCode::kUnsupported,
                fmt::format("the layers fall into {} groups, and the most is {}",
                            layout.num_groups(), kMaxGroups));
  }
  return layout;
}

Status Layout::PlaceState(const std::vector<int64_t>& state_bytes, int64_t max_block_bytes) {
  for (const int64_t bytes : state_bytes) {
    if (bytes <= 0 || bytes > max_block_bytes) {
      return Fail(
          ErrorCode::kInvalidArgument,
          fmt::format("the state of recurrent layer {} must have from 1 to {} bytes, not {}",
                      state_layers_.size(), max_block_bytes, bytes));
    }
    if (state_groups_.empty() || state_groups_.back() + bytes > max_block_bytes) {
      state_groups_.push_back(0);
    }
    state_layers_.push_back({.bytes = bytes,
                             .group = static_cast<int32_t>(state_groups_.size() - 1),
                             .offset_bytes = state_groups_.back()});
    state_groups_.back() += RoundUp(bytes, kStateAlignmentBytes);
  }
  for (int64_t& bytes : state_groups_) bytes = RoundUp(bytes, kBlockAlignmentBytes);
  return {};
}

bool Layout::quantised() const {
  return std::ranges::any_of(
      layers_, [](const LayerPlacement& layer) { return layer.shape.format.quantised(); });
}

int32_t Layout::BlocksFor(int32_t tokens) const {
  return static_cast<int32_t>(DivideUp(tokens, block_tokens_));
}

int64_t Layout::BlockBytes(int32_t group, int32_t index) const {
  if (group >= std::ssize(groups_)) return state_groups_[group - groups_.size()];
  return index == 0 ? groups_[group].first_block_bytes : groups_[group].block_bytes;
}

int64_t Layout::RowBytes() const {
  int64_t bytes = 0;
  for (const LayerGroup& group : groups_) bytes += group.block_bytes;
  return bytes;
}

int64_t Layout::FirstRowBytes() const {
  int64_t bytes = 0;
  for (const LayerGroup& group : groups_) bytes += group.first_block_bytes;
  return bytes;
}

int64_t Layout::StateBytes() const {
  return std::reduce(state_groups_.begin(), state_groups_.end());
}

int64_t Layout::TokensThatFit(int64_t budget_bytes) const {
  const int64_t rest_bytes = budget_bytes - PeakBytes(1, 1);
  if (rest_bytes < 0) return 0;
  if (groups_.empty()) return std::numeric_limits<int32_t>::max();
  return (1 + rest_bytes / RowBytes()) * block_tokens_;
}

int64_t Layout::PeakBytes(int32_t tokens, int32_t step_tokens) const {
  int64_t bytes = tokens > 0 ? StateBytes() : 0;
  for (const LayerGroup& group : groups_) {
    int64_t blocks = BlocksFor(tokens);
    if (group.span.kind != AttentionSpan::Kind::kFull) {
      // A step sees this many positions, which may start at the very end of a block.
      const int64_t visible = int64_t{group.span.tokens} - 1 + step_tokens;
      blocks = std::min(blocks, 1 + DivideUp(visible - 1, block_tokens_));
    }
    if (blocks > 0) bytes += group.first_block_bytes + (blocks - 1) * group.block_bytes;
  }
  return bytes;
}

int32_t Layout::LongestSequence(int64_t budget_bytes, int32_t step_tokens, int32_t limit) const {
  // The peak never falls as a sequence grows, so this is a binary search.
  const auto shorter = std::views::iota(0, limit);
  const auto end = std::ranges::partition_point(
      shorter, [&](int32_t tokens) { return PeakBytes(tokens + 1, step_tokens) <= budget_bytes; });
  return static_cast<int32_t>(end - shorter.begin());
}

}  // namespace kvkeep
