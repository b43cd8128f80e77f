#include "tools/plan/engine_footprint.h"

#include <algorithm>
#include <vector>

namespace kvkeep::plan {
namespace {

constexpr int64_t kSaturatedBytes = int64_t{1} << 60;

// Layers that are alike.
struct LayerSet {
  AttentionSpan span;
  int64_t token_bytes = 0;  // Of one layer.
  int64_t layers = 0;
};

int64_t StoredVectorBytes(const KvRules& rules, int64_t dim) {
  return CodeBytes(rules.type, dim) * (rules.is_fp32 ? 2 : 1) + rules.scale_bytes;
}

std::vector<LayerSet> SetsOf(const ModelSpec& model, int32_t cards, const KvRules& rules) {
  std::vector<LayerSet> sets;
  for (const LayerShape& layer : model.layers) {
    const bool frees = layer.span.kind == AttentionSpan::Kind::kSliding ? rules.frees_sliding
                                                                        : rules.frees_chunked;
    const AttentionSpan span = frees ? layer.span : AttentionSpan();
    const int64_t bytes = std::max(layer.kv_heads / cards, 1) *
                          (StoredVectorBytes(rules, layer.key_dim) +
                           (layer.value_in_key ? 0 : StoredVectorBytes(rules, layer.value_dim)));
    auto set = std::ranges::find_if(sets, [&](const LayerSet& other) {
      return other.span == span && other.token_bytes == bytes;
    });
    if (set == sets.end()) set = sets.insert(set, {span, bytes, 0});
    ++set->layers;
  }
  return sets;
}

// vLLM's groups are as large as the smallest set, or as the largest if that is not much more.
void PadToGroups(std::vector<LayerSet>& sets) {
  const auto [fewest, most] = std::ranges::minmax(sets, {}, &LayerSet::layers);
  const int64_t group = 2 * most.layers < 3 * fewest.layers ? most.layers : fewest.layers;
  for (LayerSet& set : sets) set.layers = RoundUpTo(set.layers, group);
}

// In whole blocks, with `new_tokens` being computed. A window may straddle one block more.
int64_t HeldTokens(AttentionSpan span, int32_t context, int32_t new_tokens, int32_t block) {
  const int64_t all = RoundUpTo(context, block);
  if (span.kind == AttentionSpan::Kind::kFull) return all;
  return std::min(all, RoundUpTo(int64_t{span.tokens} - 1 + new_tokens, block) + block);
}

}  // namespace

int64_t DivideUp(int64_t count, int64_t divisor) {
  return count / divisor + (count % divisor != 0 ? 1 : 0);
}

int64_t RoundUpTo(int64_t count, int64_t unit) { return DivideUp(count, unit) * unit; }

int64_t EngineFootprint::BytesFor(int64_t users) const {
  return once_bytes + std::min(users, kSaturatedBytes / each_bytes) * each_bytes;
}

int64_t EngineFootprint::UsersThatFit(int64_t bytes) const {
  return std::max<int64_t>(bytes - once_bytes, 0) / each_bytes;
}

EngineFootprint CountEngineKv(const ModelSpec& model, int32_t cards, Usage usage,
                              const KvRules& rules) {
  std::vector<LayerSet> sets = SetsOf(model, cards, rules);
  if (rules.pads_layers && !sets.empty()) PadToGroups(sets);
  for (const SideCache& cache : model.side_caches) {
    sets.push_back({{}, DivideUp(StoredVectorBytes(rules, cache.dim), cache.tokens), 1});
  }
  const int32_t context = usage.context_tokens;
  const int32_t block = rules.block_tokens;
  const int32_t shared_tokens = std::min(usage.shared_tokens, context - 1) / block * block;
  EngineFootprint card;
  for (const int64_t bytes : StateOnCard(model, cards)) card.user_bytes += bytes;
  int64_t shared_bytes = 0;
  for (const LayerSet& set : sets) {
    const int64_t bytes = set.layers * set.token_bytes;
    const int64_t held = HeldTokens(set.span, context, 1, block);
    card.token_bytes += bytes;
    card.user_bytes += bytes * held;
    card.once_bytes +=
        bytes * (HeldTokens(set.span, context, std::max(rules.in_flight_tokens, 1), block) - held);
    if (set.span.FirstVisible(context - 1) == 0) shared_bytes += bytes * shared_tokens;
  }
  card.once_bytes += shared_bytes;
  card.each_bytes = card.user_bytes - shared_bytes;
  return card;
}

}  // namespace kvkeep::plan
