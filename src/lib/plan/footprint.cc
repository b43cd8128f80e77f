#include "lib/plan/footprint.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <vector>

#include "lib/base/check.h"
#include "lib/cache/checkpoint_plan.h"
#include "lib/plan/hardware.h"

namespace kvkeep::plan {
namespace {

int32_t VisibleTokens(AttentionSpan span, int32_t context_tokens) {
  return span.kind == AttentionSpan::Kind::kFull ? context_tokens
                                                 : std::min(context_tokens, span.tokens);
}

// A block holds no whole number of compressed entries, so together they are laid out as one 16-bit
// vector, of their mean size for a token.
void AddSideCaches(const ModelSpec& model, KvFormat format, std::vector<LayerShape>& layers) {
  double compressed_bytes = 0;
  for (const SideCache& cache : model.side_caches) {
    if (cache.tokens == 1) {
      layers.push_back(cache.shape(format));
    } else {
      compressed_bytes += static_cast<double>(cache.shape(format).bytes_per_token()) / cache.tokens;
    }
  }
  if (compressed_bytes > 0) {
    layers.push_back(
        SideCache{.dim = static_cast<int32_t>(std::ceil(compressed_bytes / 2))}.shape());
  }
}

}  // namespace

int32_t PartsToSplit(const ModelSpec& model) {
  return model.layers.empty() ? kCardsInAHost : model.query_heads;
}

bool CanSplit(const ModelSpec& model, int32_t cards) {
  return PartsToSplit(model) % cards == 0 &&
         std::ranges::all_of(model.layers, [&](const LayerShape& layer) {
           return layer.kv_heads % cards == 0 || cards % layer.kv_heads == 0;
         });
}

std::vector<int64_t> StateOnCard(const ModelSpec& model, int32_t cards) {
  std::vector<int64_t> layers = model.state_bytes;
  for (int64_t& bytes : layers) bytes = (bytes + cards - 1) / cards;
  for (const SideCache& cache : model.side_caches) {
    if (cache.state_bytes > 0) layers.push_back(cache.state_bytes);
  }
  return layers;
}

Result<Footprint> Footprint::Create(const ModelSpec& model, const FootprintOptions& options) {
  KVKEEP_CHECK(CanSplit(model, options.cards));
  std::vector<LayerShape> layers = model.layers;
  for (LayerShape& layer : layers) {
    layer.kv_heads = std::max(layer.kv_heads / options.cards, 1);
    layer.format = options.format;
  }
  AddSideCaches(model, options.format, layers);
  return Layout::Create(layers, options.block_tokens, StateOnCard(model, options.cards))
      .map([&](Layout layout) {
        return Footprint(std::move(layout), options.step_tokens, model.is_recurrent());
      });
}

int64_t Footprint::BytesPerToken() const {
  int64_t bytes = 0;
  for (const LayerPlacement& layer : layout_.layers()) bytes += layer.shape.bytes_per_token();
  return bytes;
}

int64_t Footprint::BytesPerTokenPastWindows() const {
  int64_t bytes = 0;
  for (const LayerPlacement& layer : layout_.layers()) {
    if (layer.shape.span.kind == AttentionSpan::Kind::kFull) bytes += layer.shape.bytes_per_token();
  }
  return bytes;
}

int64_t Footprint::ContentBytes(int32_t context_tokens) const {
  int64_t bytes = 0;
  for (const StatePlacement& layer : layout_.state_layers()) bytes += layer.bytes;
  for (const LayerPlacement& layer : layout_.layers()) {
    const int32_t visible = VisibleTokens(layer.shape.span, context_tokens);
    // A sequence's first block stays at 16 bits, for as long as a window still sees it.
    const int32_t in_first_block =
        std::clamp(layout_.block_tokens() - (context_tokens - visible), 0, visible);
    bytes += in_first_block * layer.shape.first_block_bytes_per_token() +
             (visible - in_first_block) * layer.shape.bytes_per_token();
  }
  return bytes;
}

int64_t Footprint::HeldBytes(int32_t context_tokens) const {
  return layout_.PeakBytes(context_tokens, 1);
}

Footprint::Need Footprint::NeedOf(Usage usage) const {
  // A prompt's last token is always computed, so its block is the user's own.
  const int32_t shared_blocks =
      std::min(usage.shared_tokens, usage.context_tokens - 1) / layout_.block_tokens();
  int64_t shared_bytes = 0;
  for (const LayerGroup& group : layout_.groups()) {
    // A window that has moved on may have left the prefix behind.
    if (shared_blocks > 0 &&
        VisibleTokens(group.span, usage.context_tokens) == usage.context_tokens) {
      shared_bytes += group.first_block_bytes + (shared_blocks - 1) * group.block_bytes;
    }
  }
  // A window holds more while a chunk of a prompt is computed, and a step has room for one chunk.
  const int64_t chunk_bytes = layout_.PeakBytes(usage.context_tokens, step_tokens_) -
                              layout_.PeakBytes(usage.context_tokens, 1);
  // Users take up a prefix from its checkpoint, and each goes on with a state of its own.
  const int64_t checkpoint_bytes = shared_blocks > 0 ? layout_.StateBytes() : 0;
  return {.once_bytes = shared_bytes + checkpoint_bytes + chunk_bytes,
          .each_bytes = HeldBytes(usage.context_tokens) - shared_bytes};
}

int64_t Footprint::PromptCheckpointBytes(Usage usage) const {
  if (!takes_checkpoints_) return 0;
  int64_t bytes = 0;
  const CheckpointPlan prompt(layout_, CheckpointRule::kDefault, usage.context_tokens);
  for (int32_t at = usage.shared_tokens; const auto next = prompt.NextAfter(at, at, nullptr);
       at = next->position) {
    bytes += layout_.StateBytes();
  }
  return bytes;
}

int64_t Footprint::BytesFor(int64_t users, Usage usage) const {
  const Need need = NeedOf(usage);
  if (users > (INT64_MAX - need.once_bytes) / need.each_bytes) return INT64_MAX;
  return need.once_bytes + users * need.each_bytes;
}

int64_t Footprint::UsersThatFit(int64_t budget_bytes, Usage usage) const {
  const Need need = NeedOf(usage);
  return std::max<int64_t>(budget_bytes - need.once_bytes, 0) / need.each_bytes;
}

int32_t Footprint::LongestContext(int64_t budget_bytes, int64_t users,
                                  int32_t shared_tokens) const {
  // A longer context never needs less, so a bisection finds it.
  const auto shorter = std::views::iota(0, kMaxContextTokens);
  const auto end = std::ranges::partition_point(shorter, [&](int32_t tokens) {
    return BytesFor(users, {tokens + 1, shared_tokens}) <= budget_bytes;
  });
  return static_cast<int32_t>(end - shorter.begin());
}

}  // namespace kvkeep::plan
