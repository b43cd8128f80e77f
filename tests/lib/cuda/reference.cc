#include "reference.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "lib/attention/kv_transform.h"

namespace kvkeep::cuda {
namespace {

// As in "Train Short, Test Long" (Press, Smith and Lewis, 2022).
double SlopeOf(const Attention& attention, int32_t head) {
  if (attention.max_alibi_bias <= 0) return 0;
  const int32_t whole = std::bit_floor<uint32_t>(attention.queries.heads);
  const double ratio = std::exp2(-double{attention.max_alibi_bias} / whole);
  return head < whole ? std::pow(ratio, head + 1)
                      : std::pow(std::sqrt(ratio), 2 * (head - whole) + 1);
}

}  // namespace

std::vector<float> StoreOnHost(const kernels::PagedLayer& layer, kernels::KvSide side,
                               std::vector<float> vectors, HostPages& pages) {
  const int32_t dim = kernels::DimOf(layer, side);
  const bool quantised = kernels::IsQuantised(layer, side);
  for (size_t index = 0; index * dim < vectors.size(); ++index) {
    const int32_t position = index / layer.kv_heads;
    const int32_t kv_head = index % layer.kv_heads;
    const int32_t token = position % kernels::kTileTokens;
    float* vector = &vectors[index * dim];
    std::byte* page = pages[position / layer.block_tokens].data();
    const kernels::TilePart part = kernels::PartOf(layer, side, kv_head, position);
    if (quantised) kernels::ToStored(layer, side, kv_head, position, vector);
    if (part.type == KvType::kF16) {
      auto* halves = reinterpret_cast<_Float16*>(page + part.codes_offset);
      for (int32_t i = 0; i < dim; ++i) {
        vector[i] = halves[kernels::ElementIndex(side, dim, token, i)] =
            static_cast<_Float16>(kernels::Storable(vector[i]));
      }
    } else {
      kernels::StoreCodes(vector, side, dim, token, part, page);
      kernels::LoadCodes(page, part, side, dim, token, vector);
    }
    if (quantised) kernels::FromStored(layer, side, kv_head, position, 1, vector);
  }
  return vectors;
}

std::vector<double> AttendOnHost(const Attention& attention, const ReferenceInputs& inputs,
                                 int32_t position, int32_t head) {
  const kernels::PagedLayer& layer = attention.layer;
  const int64_t heads = attention.queries.heads;
  const int64_t kv_head = head / (heads / layer.kv_heads);
  const float* query = &inputs.queries[(position * heads + head) * layer.key_dim];
  const double slope = SlopeOf(attention, head);
  const double cap = attention.soft_cap;
  std::vector<double> output(layer.value_dim);
  double total = inputs.sinks.empty() ? 0 : std::exp(double{inputs.sinks[head]});
  for (int64_t seen = attention.span.FirstVisible(position); seen <= position; ++seen) {
    if (inputs.pages[seen / layer.block_tokens] == nullptr) continue;
    const int64_t vector = seen * layer.kv_heads + kv_head;
    double score = attention.scale * std::inner_product(query, query + layer.key_dim,
                                                        &inputs.keys[vector * layer.key_dim], 0.0,
                                                        std::plus(), std::multiplies<double>());
    if (cap != 0) score = cap * std::tanh(score / cap);
    const double weight = std::exp(score - slope * (position - seen));
    const float* value =
        &inputs.values[vector * (layer.value_in_key ? layer.key_dim : layer.value_dim)];
    total += weight;
    for (int32_t i = 0; i < layer.value_dim; ++i) output[i] += weight * value[i];
  }
  for (double& element : output) element /= total;
  return output;
}

}  // namespace kvkeep::cuda
