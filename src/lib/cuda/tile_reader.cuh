// Streams one KV head's tiles from their pages through shared memory, some way ahead of their use,
// and presents each as 16-bit floats. All threads of a block call it together.
//
// A block takes one slice of the values' dimensions, since its sums must fit in registers. Shared
// memory is addressed in chunks of 16 bytes, which are 8 halves and one row of an ldmatrix.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "lib/attention/kv_transform.h"
#include "lib/cuda/launch.cuh"
#include "lib/cuda/unpack.cuh"

namespace kvkeep::cuda {

inline constexpr int kStages = 3;
inline constexpr int kSliceDims = 128;
inline constexpr int kChunkHalves = 8;
inline constexpr int kSliceChunks = kSliceDims / kChunkHalves;
inline constexpr int kScaleChunks = 2;  // Of a tile's keys, or of its values.

// These two put eight rows that are loaded together in different banks. Keys are [dim][token], at
// two chunks a dimension, and values are [token][dim].
__device__ inline int KeyChunk(int chunk) { return chunk ^ (chunk >> 3 & 1); }
__host__ __device__ constexpr int ValueChunk(int token, int chunk) {
  return token * (kSliceChunks + 1) + chunk;
}

// In chunks. A stage has keys, their scales, the values' scales, and values. A quantised layer has
// one stage more, into which codes are unpacked.
struct TileLayout {
  int scales;
  int values;
  int stage;
  int total;
  int block_tiles_log2;
};

inline TileLayout LayOutTiles(const kernels::PagedLayer& layer) {
  const int scales = 2 * layer.key_dim;
  const int values = scales + 2 * kScaleChunks;
  const int stage =
      values + (layer.value_in_key ? 0 : Max(ValueChunk(kTileTokens, 0), layer.value_dim));
  return {scales, values, stage, stage * (kStages + (layer.format.quantised() ? 1 : 0)),
          std::countr_zero<uint32_t>(layer.block_tokens / kTileTokens)};
}

// A tile's keys, or its values. An element is its half times its token's scale times `unit`.
struct TileSide {
  const uint4* halves;
  const kernels::ScaleBits* scales;  // Null is 1.
  float unit;

  __device__ float Scale(int token) const {
    return scales != nullptr ? kernels::DecodeScale(scales[token]) * unit : 1;
  }
};

struct Tile {
  TileSide keys;
  TileSide values;  // The keys again, if `value_in_key`.
};

struct Slice {
  int first;
  int dims;
};

template <int kThreads>
class TileReader {
 public:
  // `pages` is one sequence's table.
  __device__ TileReader(const kernels::PagedLayer& layer, const TileLayout& layout,
                        std::byte* const* pages, int kv_head, Slice slice, uint4* memory)
      : layer_(layer),
        layout_(layout),
        pages_(pages),
        kv_head_(kv_head),
        slice_(slice),
        memory_(memory) {}

  __device__ bool IsHole(int tile) const { return PageOf(tile) == nullptr; }

  // Starts the copies of a tile, over the one that is kStages before it.
  __device__ void Fetch(int tile) const {
    const std::byte* page = PageOf(tile);
    if (page == nullptr) return;
    uint4* stage = StageOf(tile);
    const kernels::TilePart keys = PartOf(kernels::KvSide::kKeys, tile);
    if (keys.type == KvType::kF16) {
      const auto* from = reinterpret_cast<const uint4*>(page + keys.codes_offset);
      for (int i = threadIdx.x; i < 2 * layer_.key_dim; i += kThreads) {
        ptx::CopyAsync(stage + KeyChunk(i), from + i);
      }
    } else {
      FetchCodes(page, keys, layer_.key_dim, stage, stage + layout_.scales);
    }
    if (layer_.value_in_key) return;

    const kernels::TilePart values = PartOf(kernels::KvSide::kValues, tile);
    uint4* to = stage + layout_.values;
    if (values.type == KvType::kF16) {
      const auto* from = reinterpret_cast<const uint4*>(page + values.codes_offset);
      ForEachValueChunk([&](int chunk, int stored) { ptx::CopyAsync(to + chunk, from + stored); });
    } else {
      FetchCodes(page, values, layer_.value_dim, to, stage + layout_.scales + kScaleChunks);
    }
  }

  // The tile's copies have arrived, and every thread is done with the tile before it.
  __device__ Tile Open(int tile) const {
    const uint4* stage = StageOf(tile);
    uint4* unpacked = memory_ + kStages * layout_.stage;
    const auto* scales = reinterpret_cast<const kernels::ScaleBits*>(stage + layout_.scales);
    Tile opened{{stage, nullptr, 1}, {stage + layout_.values, nullptr, 1}};
    if (const KvType type = PartOf(kernels::KvSide::kKeys, tile).type; type != KvType::kF16) {
      UnpackKeys(type, stage, unpacked);
      opened.keys = {unpacked, scales, CodeUnit(type)};
    }
    const KvType type = PartOf(kernels::KvSide::kValues, tile).type;
    if (layer_.value_in_key) {
      opened.values = opened.keys;
    } else if (type != KvType::kF16) {
      UnpackValues(type, stage + layout_.values, unpacked + layout_.values);
      opened.values = {unpacked + layout_.values, scales + kTileTokens, CodeUnit(type)};
    }
    if (layer_.format.quantised()) __syncthreads();
    return opened;
  }

 private:
  __device__ const std::byte* PageOf(int tile) const {
    return pages_[tile >> layout_.block_tiles_log2];
  }

  __device__ uint4* StageOf(int tile) const { return memory_ + tile % kStages * layout_.stage; }

  __device__ kernels::TilePart PartOf(kernels::KvSide side, int tile) const {
    return kernels::PartOf(layer_, side, kv_head_, tile * kTileTokens);
  }

  // Visits this thread's share of the slice: a chunk, and which run of 8 stored elements it is.
  template <typename Visit>
  __device__ void ForEachValueChunk(const Visit& visit) const {
    const int column = threadIdx.x % kSliceChunks;
    if (column * kChunkHalves >= slice_.dims) return;
#pragma unroll
    for (int first = 0; first < kTileTokens; first += kThreads / kSliceChunks) {
      const int token = first + threadIdx.x / kSliceChunks;
      visit(ValueChunk(token, column),
            (token * layer_.value_dim + slice_.first) / kChunkHalves + column);
    }
  }

  __device__ static void FetchCodes(const std::byte* page, const kernels::TilePart& part, int dim,
                                    uint4* codes, uint4* scales) {
    const auto* from = reinterpret_cast<const uint4*>(page + part.codes_offset);
    const int chunks =
        CodeBytes(part.type, dim);  // A tile has as many tokens as a chunk has bytes.
    for (int i = threadIdx.x; i < chunks; i += kThreads) ptx::CopyAsync(codes + i, from + i);
    if (threadIdx.x < kScaleChunks) {
      ptx::CopyAsync(scales + threadIdx.x,
                     reinterpret_cast<const uint4*>(page + part.scales_offset) + threadIdx.x);
    }
  }

  __device__ void UnpackKeys(KvType type, const uint4* from, uint4* to) const {
    const auto* codes = reinterpret_cast<const uint2*>(from);
    const int dim = layer_.key_dim;
    if (type == KvType::kInt4) {
      for (int i = threadIdx.x; i < dim; i += kThreads) {
        UnpackNibblesApart(codes[i], to[KeyChunk(i)], to[KeyChunk(i + dim)]);
      }
      return;
    }
    for (int i = threadIdx.x; i < 2 * dim; i += kThreads) {
      to[KeyChunk(i)] = UnpackBytes(type, codes[i]);
    }
  }

  __device__ void UnpackValues(KvType type, const uint4* from, uint4* to) const {
    ForEachValueChunk([&](int chunk, int stored) {
      to[chunk] = type == KvType::kInt4
                      ? UnpackNibbles(reinterpret_cast<const uint32_t*>(from)[stored])
                      : UnpackBytes(type, reinterpret_cast<const uint2*>(from)[stored]);
    });
  }

  const kernels::PagedLayer& layer_;
  const TileLayout& layout_;
  std::byte* const* pages_;
  int kv_head_;
  Slice slice_;
  uint4* memory_;
};

}  // namespace kvkeep::cuda
