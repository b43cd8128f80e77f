// What a quantised layer does to a vector before it is coded, and how attention makes up for that.
// Needs only the standard library.
//
// A vector is stored as H((x - mean) / scale), where H is a Hadamard rotation. That leaves nearly
// Gaussian elements, however large a few channels are. Attention never undoes it for a token: it
// scores with H(query * scale) and adds query . mean, and maps only its output back.
#pragma once

#include <cmath>
#include <cstdint>

#include "lib/attention/kv_codec.h"
#include "lib/attention/page_tile.h"
#include "lib/attention/paged_kv.h"

namespace kvkeep::kernels {

// KvTransform::cos_sin is stored by runs of this many tiles.
inline constexpr int32_t kCosSinTiles = 16;

KVKEEP_HOST_DEVICE inline int64_t CosSinIndex(int32_t key_dim, int32_t position, int32_t row) {
  const int64_t tile = position / kTileTokens;
  return (tile / kCosSinTiles * key_dim + row) * kCosSinTiles + tile % kCosSinTiles;
}

// H mixes runs of this many channels. No run straddles the end of a value that is part of a key.
KVKEEP_HOST_DEVICE inline int32_t RotationSize(const PagedLayer& layer, KvSide side) {
  const int32_t dims = layer.value_in_key ? layer.key_dim | layer.value_dim : DimOf(layer, side);
  return dims & -dims;
}

// H, which is its own inverse: butterflies at strides 1, 2, 4 and so on, then 1 / sqrt(size).
KVKEEP_HOST_DEVICE inline void Rotate(float* vector, int32_t dim, int32_t size) {
  for (float* x = vector; x < vector + dim; x += 4) {
    const float sums[] = {x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]};
    x[0] = sums[0] + sums[2];
    x[1] = sums[1] + sums[3];
    x[2] = sums[0] - sums[2];
    x[3] = sums[1] - sums[3];
  }
  for (int32_t stride = 4; stride < size; stride *= 2) {
    for (int32_t first = 0; first < dim; first = (first + stride + 4) & ~stride) {
      float* low = vector + first;
      float* high = low + stride;
      const float a[] = {low[0], low[1], low[2], low[3]};
      const float b[] = {high[0], high[1], high[2], high[3]};
      for (int32_t i = 0; i < 4; ++i) low[i] = a[i] + b[i];
      for (int32_t i = 0; i < 4; ++i) high[i] = a[i] - b[i];
    }
  }
  const float norm = 1 / sqrtf(static_cast<float>(size));
  for (float* x = vector; x < vector + dim; x += 4) {
    for (int32_t i = 0; i < 4; ++i) x[i] *= norm;
  }
}

// One head's constants; both are null if the layer has none. A value that is part of a key has the
// key's, and RoPE must leave those channels alone.
KVKEEP_HOST_DEVICE inline ChannelConstants HeadConstants(const PagedLayer& layer, KvSide side,
                                                         int32_t kv_head) {
  const bool keys = side == KvSide::kKeys || layer.value_in_key;
  const ChannelConstants& all = keys ? layer.transform.keys : layer.transform.values;
  if (all.means == nullptr) return {};
  const int64_t offset = int64_t{kv_head} * (keys ? layer.key_dim : layer.value_dim);
  return {all.means + offset, all.scales + offset};
}

// vector += factor * mean.
KVKEEP_HOST_DEVICE inline void AddMean(const PagedLayer& layer, KvSide side, const float* means,
                                       int32_t position, float factor, float* vector) {
  if (side == KvSide::kValues) {
    for (int32_t i = 0; i < layer.value_dim; ++i) vector[i] += factor * means[i];
    return;
  }
  const KvTransform& transform = layer.transform;
  for (int32_t row = 0; row < layer.key_dim; row += 2) {
    const int32_t a = transform.pairs[row];
    const int32_t b = transform.pairs[row + 1];
    const float cosine = transform.cos_sin[CosSinIndex(layer.key_dim, position, row)];
    const float sine = transform.cos_sin[CosSinIndex(layer.key_dim, position, row + 1)];
    vector[a] += factor * (means[a] * cosine - means[b] * sine);
    vector[b] += factor * (means[a] * sine + means[b] * cosine);
  }
}

// In place. Returns whether any element overflowed.
KVKEEP_HOST_DEVICE inline bool MakeStorable(float* vector, int32_t dim) {
  if (LargestMagnitude(vector, dim) <= kLargestHalf) return false;
  bool overflowed = false;
  for (int32_t i = 0; i < dim; ++i) {
    if (fabsf(vector[i]) <= kLargestHalf) continue;
    overflowed = overflowed || Overflows(vector[i]);
    vector[i] = Storable(vector[i]);
  }
  return overflowed;
}

// In place. The result is Storable. Returns whether the vector overflowed, before or after.
KVKEEP_HOST_DEVICE inline bool ToStored(const PagedLayer& layer, KvSide side, int32_t kv_head,
                                        int32_t position, float* vector) {
  const int32_t dim = DimOf(layer, side);
  const bool overflowed = MakeStorable(vector, dim);
  if (const ChannelConstants head = HeadConstants(layer, side, kv_head); head.means != nullptr) {
    AddMean(layer, side, head.means, position, -1, vector);
    for (int32_t i = 0; i < dim; ++i) vector[i] /= head.scales[i];
  }
  Rotate(vector, dim, RotationSize(layer, side));
  return MakeStorable(vector, dim) || overflowed;
}

// The reverse, also for a weighted sum of stored values whose weights add up to `weight`.
KVKEEP_HOST_DEVICE inline void FromStored(const PagedLayer& layer, KvSide side, int32_t kv_head,
                                          int32_t position, float weight, float* vector) {
  const int32_t dim = DimOf(layer, side);
  Rotate(vector, dim, RotationSize(layer, side));
  if (const ChannelConstants head = HeadConstants(layer, side, kv_head); head.means != nullptr) {
    for (int32_t i = 0; i < dim; ++i) vector[i] *= head.scales[i];
    AddMean(layer, side, head.means, position, weight, vector);
  }
}

KVKEEP_HOST_DEVICE inline bool HasTurningMeans(const PagedLayer& layer) {
  return IsQuantised(layer, KvSide::kKeys) && layer.transform.cos_sin != nullptr;
}

// If HasTurningMeans, for a query that is not yet transformed: query . mean is the sum over
// rows of terms[row * stride] * cos_sin[CosSinIndex(key_dim, position, row)].
KVKEEP_HOST_DEVICE inline void MeanTerms(const PagedLayer& layer, int32_t kv_head,
                                         const float* query, float* terms, int64_t stride) {
  const float* means = HeadConstants(layer, KvSide::kKeys, kv_head).means;
  for (int32_t row = 0; row < layer.key_dim; row += 2) {
    const int32_t a = layer.transform.pairs[row];
    const int32_t b = layer.transform.pairs[row + 1];
    terms[row * stride] = query[a] * means[a] + query[b] * means[b];
    terms[(row + 1) * stride] = query[b] * means[a] - query[a] * means[b];
  }
}

}  // namespace kvkeep::kernels
