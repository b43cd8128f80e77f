// The layout of one layer inside a block: a stored format, the same on every processor. Needs only
// the standard library.
//
// It is [KV head][tile of 16 tokens]. A tile holds keys [dimension][token], the keys' scales, the
// values' scales, then values [token][dimension]. So scores vectorise across tokens and outputs
// across dimensions, and neither sum crosses lanes. 16-bit elements have no scales.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "lib/attention/kv_codec.h"
#include "lib/attention/paged_kv.h"

namespace kvkeep::kernels {

inline constexpr int64_t kTileTokens = 16;

enum class KvSide { kKeys, kValues };

KVKEEP_HOST_DEVICE inline int32_t DimOf(const PagedLayer& layer, KvSide side) {
  return side == KvSide::kKeys ? layer.key_dim : layer.value_dim;
}

// Whether vectors pass through the layer's transform, as they then do in the first block too.
KVKEEP_HOST_DEVICE inline bool IsQuantised(const PagedLayer& layer, KvSide side) {
  const bool keys = side == KvSide::kKeys || layer.value_in_key;
  return (keys ? layer.format.keys : layer.format.values) != KvType::kF16;
}

// Where a tile's keys, or its values, lie in their block.
struct TilePart {
  KvType type;
  int64_t codes_offset;
  int64_t scales_offset;  // Of ScaleBits[token].
};

// Of the tile that holds `position`. If `layer.value_in_key`, there are only keys.
KVKEEP_HOST_DEVICE inline TilePart PartOf(const PagedLayer& layer, KvSide side, int32_t kv_head,
                                          int32_t position) {
  const bool exact = position < layer.block_tokens;
  const KvFormat format = exact ? KvFormat() : layer.format;
  const int64_t key_bytes = VectorBytes(format.keys, layer.key_dim);
  const int64_t value_bytes = layer.value_in_key ? 0 : VectorBytes(format.values, layer.value_dim);
  const int64_t first_token = (position & (layer.block_tokens - 1)) / kTileTokens * kTileTokens;
  const int64_t tile =
      (exact ? layer.first_offset_bytes : layer.offset_bytes) +
      (int64_t{kv_head} * layer.block_tokens + first_token) * (key_bytes + value_bytes);
  if (side == KvSide::kKeys) {
    return {format.keys, tile, tile + kTileTokens * CodeBytes(format.keys, layer.key_dim)};
  }
  const int64_t end = tile + kTileTokens * (key_bytes + value_bytes);
  return {format.values, end - kTileTokens * CodeBytes(format.values, layer.value_dim),
          tile + kTileTokens * key_bytes};
}

// Null for a hole.
inline std::byte* PageAt(const PagedLayer& layer, std::span<std::byte* const> pages,
                         int32_t position) {
  const size_t index = position >> std::countr_zero(static_cast<uint32_t>(layer.block_tokens));
  return index < pages.size() ? pages[index] : nullptr;
}

// Which of a part's elements is dimension `i` of the tile's token `token`.
KVKEEP_HOST_DEVICE inline int32_t ElementIndex(KvSide side, int32_t dim, int32_t token, int32_t i) {
  return side == KvSide::kKeys ? i * static_cast<int32_t>(kTileTokens) + token : token * dim + i;
}

// An int4 byte holds two codes of one token, the earlier in its low bits: dimensions i and
// i + dim / 2 of a key, or 2i and 2i + 1 of a value.
struct NibblePlace {
  int32_t byte;
  int32_t shift;
};

KVKEEP_HOST_DEVICE inline NibblePlace NibbleOf(KvSide side, int32_t dim, int32_t element) {
  if (side == KvSide::kValues) return {element / 2, element % 2 * 4};
  const int32_t bytes = dim * static_cast<int32_t>(kTileTokens) / 2;
  return element < bytes ? NibblePlace{element, 0} : NibblePlace{element - bytes, 4};
}

// Quantises one token's transformed vector into a part that is not 16-bit.
KVKEEP_HOST_DEVICE inline void StoreCodes(const float* vector, ScaleBits scale, KvSide side,
                                          int32_t dim, int32_t token, const TilePart& part,
                                          std::byte* block) {
  reinterpret_cast<ScaleBits*>(block + part.scales_offset)[token] = scale;
  const float inverse = 1 / DecodeScale(scale);
  auto* codes = reinterpret_cast<uint8_t*>(block + part.codes_offset);
  const KvType type = part.type;
  for (int32_t first = 0; first < dim; first += kQuantisedDimMultiple) {
    uint8_t run[kQuantisedDimMultiple];
    EncodeRun(type, vector + first, inverse, run);
    const int32_t start = ElementIndex(side, dim, token, first);
    const int32_t stride = ElementIndex(side, dim, 0, 1);
    if (type != KvType::kInt4) {
      KVKEEP_UNROLL
      for (int32_t i = 0; i < kQuantisedDimMultiple; ++i) codes[start + i * stride] = run[i];
    } else if (side == KvSide::kValues) {
      uint8_t* bytes = codes + NibbleOf(side, dim, start).byte;
      for (int32_t i = 0; i < kQuantisedDimMultiple; i += 2) *bytes++ = run[i] | run[i + 1] << 4;
    } else {
      // Each half of a run is in one half of the key.
      for (int32_t half = 0; half < kQuantisedDimMultiple; half += kQuantisedDimMultiple / 2) {
        const NibblePlace place = NibbleOf(side, dim, start + half * stride);
        uint8_t* byte = codes + place.byte;
        KVKEEP_UNROLL
        for (int32_t i = 0; i < kQuantisedDimMultiple / 2; ++i, byte += stride) {
          *byte = place.shift == 0 ? run[half + i] : *byte | run[half + i] << 4;
        }
      }
    }
  }
}

KVKEEP_HOST_DEVICE inline void StoreCodes(const float* vector, KvSide side, int32_t dim,
                                          int32_t token, const TilePart& part, std::byte* block) {
  StoreCodes(vector, ChooseScale(part.type, vector, dim), side, dim, token, part, block);
}

// The reverse.
KVKEEP_HOST_DEVICE inline void LoadCodes(const std::byte* block, const TilePart& part, KvSide side,
                                         int32_t dim, int32_t token, float* vector) {
  const float scale =
      DecodeScale(reinterpret_cast<const ScaleBits*>(block + part.scales_offset)[token]);
  const auto* codes = reinterpret_cast<const uint8_t*>(block + part.codes_offset);
  for (int32_t i = 0; i < dim; ++i) {
    const int32_t element = ElementIndex(side, dim, token, i);
    const NibblePlace place = NibbleOf(side, dim, element);
    const uint8_t code =
        part.type == KvType::kInt4 ? codes[place.byte] >> place.shift & 15 : codes[element];
    vector[i] = DecodeElement(part.type, code) * scale;
  }
}

}  // namespace kvkeep::kernels
