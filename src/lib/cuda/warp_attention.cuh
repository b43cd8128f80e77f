// Sixteen queries' attention over one tile after another, by one warp, on the tensor cores.
//
// As ptx.cuh lays fragments out, a lane has two of the queries, and four tokens of each tile. No
// query's arithmetic depends on the others, or on tiles that it does not see.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "lib/cuda/attention_state.cuh"

namespace kvkeep::cuda {

inline constexpr int kProductDims = 16;  // What one MultiplyAdd sums over.
inline constexpr int kQuadLanes = 4;     // These share two queries.

// In chunks. The one to spare puts neighbouring queries in different banks.
__host__ __device__ constexpr int QueryStride(int key_dim) { return key_dim / kChunkHalves + 1; }

struct Query {
  int token;  // Among the sequence's in this step.
  int head;
  int vector;
  int position;
};

// Queries past the task's last repeat it.
__device__ inline Query QueryOf(const Attention& attention, const AttentionTask& task, int kv_head,
                                int index) {
  const int heads = attention.queries.heads;
  const int group = heads / attention.layer.kv_heads;
  const int query = task.first_query + Min(index, task.queries - 1);
  const int token = query / group;
  const int head = kv_head * group + query % group;
  return {token, head, (task.sequence.first_row + token) * heads + head,
          task.sequence.first_position + token};
}

__device__ inline float SumOverQuad(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

__device__ inline float MaxOverQuad(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

// A lane's share of a result over part of a context.
struct Partial {
  Normalizer normalizers[2];
  float values[kSliceChunks][4] = {};  // C fragments: element i is of query i / 2.

  __device__ void Add(const Partial& next) {
    const MergeWeights weights[] = {Merge(normalizers[0], next.normalizers[0]),
                                    Merge(normalizers[1], next.normalizers[1])};
#pragma unroll
    for (int i = 0; i < kSliceChunks * 4; ++i) {
      float& value = values[i / 4][i % 4];
      value = weights[i % 4 / 2](value, next.values[i / 4][i % 4]);
    }
  }
};

class WarpAttention {
 public:
  // `queries` are the task's, in shared memory.
  __device__ WarpAttention(const AttentionArguments& arguments, const AttentionTask& task,
                           int kv_head, Slice slice, const uint4* queries)
      : arguments_(arguments), slice_(slice), lane_(threadIdx.x % kLanes) {
    const Attention& attention = arguments.attention;
    const int first = threadIdx.x / kLanes * kWarpQueries;
    queries_ = queries + (first + lane_ % 16) * QueryStride(attention.layer.key_dim) + lane_ / 16;
    first_tile_ = attention.span.FirstVisible(QueryOf(attention, task, kv_head, first).position) /
                  kTileTokens;
    const int last = QueryOf(attention, task, kv_head, first + kWarpQueries - 1).position;
    end_tile_ = first < task.queries ? last / kTileTokens + 1 : 0;
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const int index = first + lane_ / kQuadLanes + q * 8;
      const Query query = QueryOf(attention, task, kv_head, index);
      const int64_t partial = task.partials.first + query.token * task.partials.count;
      own_[q] = {query.vector, query.position, attention.span.FirstVisible(query.position),
                 arguments.scratch.factors[query.vector],
                 index < task.queries ? partial * attention.queries.heads + query.head : -1};
    }
  }

  __device__ void Attend(int index, const Tile& tile) {
    if (index < first_tile_ || index >= end_tile_) return;
    float scores[2][4] = {};  // C fragments, for tokens 0 to 7 and 8 to 15.
    Multiply(tile.keys, scores);
    float units[4];
    float value_scales[4];
    Score(index, tile, scores, units, value_scales);
    uint32_t weights[4];  // An A fragment.
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      float own[] = {scores[0][2 * q], scores[0][2 * q + 1], scores[1][2 * q],
                     scores[1][2 * q + 1]};
      Weigh(q, own, units);
      weights[q] = ptx::PackHalves(own[0] * value_scales[0], own[1] * value_scales[1]);
      weights[q + 2] = ptx::PackHalves(own[2] * value_scales[2], own[3] * value_scales[3]);
    }
    SumValues(tile.values, weights);
  }

  // The result since the last call.
  __device__ Partial EndSegment() {
    Partial ended = segment_;
    segment_ = Partial();
    ended.normalizers[0].sum = SumOverQuad(ended.normalizers[0].sum);
    ended.normalizers[1].sum = SumOverQuad(ended.normalizers[1].sum);
    return ended;
  }

  __device__ void Write(const Partial& partial) const {
    const AttentionScratch& scratch = arguments_.scratch;
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      if (own_[q].result < 0) continue;
      if (slice_.first == 0 && lane_ % kQuadLanes == 0) {
        scratch.partial_normalizers[own_[q].result] = partial.normalizers[q];
      }
      auto* to = reinterpret_cast<float2*>(scratch.partial_values + slice_.first + TokenOf(0) +
                                           own_[q].result * arguments_.attention.layer.value_dim);
#pragma unroll
      for (int chunk = 0; chunk < kSliceChunks; ++chunk) {
        if (chunk * kChunkHalves >= slice_.dims) continue;
        to[chunk * kQuadLanes] = {partial.values[chunk][2 * q], partial.values[chunk][2 * q + 1]};
      }
    }
  }

 private:
  struct OwnQuery {
    int vector;
    int position;
    int first_visible;
    QueryFactors factors;
    int64_t result;  // Its place among the partials, or -1 if it is a repeat.
  };

  // The lane's token `i` of 4.
  __device__ int TokenOf(int i) const { return lane_ % kQuadLanes * 2 + i % 2 + i / 2 * 8; }

  __device__ void Multiply(const TileSide& keys, float (&products)[2][4]) const {
    const uint4* key_row = keys.halves + KeyChunk(lane_ % 16 * 2 + lane_ / 16);
#pragma unroll 4
    for (int dim = 0; dim < arguments_.attention.layer.key_dim; dim += kProductDims) {
      uint32_t a[4];
      uint32_t b[4];
      ptx::LoadMatrices(a, queries_ + dim / kChunkHalves);
      ptx::LoadTransposed(b, key_row + dim * 2);
      ptx::MultiplyAdd(products[0], a, b[0], b[1]);
      ptx::MultiplyAdd(products[1], a, b[2], b[3]);
    }
  }

  // What the mean that was taken out of a tile's keys adds to a query's scores.
  __device__ float MeanScore(int vector, int first_position) const {
    const kernels::PagedLayer& layer = arguments_.attention.layer;
    if (!kernels::HasTurningMeans(layer)) return 0;
    const float* terms = arguments_.scratch.mean_terms + int64_t{vector} * layer.key_dim;
    float sum = 0;
#pragma unroll 4
    for (int row = lane_ % kQuadLanes; row < layer.key_dim; row += kQuadLanes) {
      const int64_t entry = kernels::CosSinIndex(layer.key_dim, first_position, row);
      sum = fmaf(terms[row], layer.transform.cos_sin[entry], sum);
    }
    return SumOverQuad(sum);
  }

  // Turns products into scores. A weight times its value's scale has to fit a half, whatever that
  // scale is. So the scale's exponent is added to the score, and `units` take it out again.
  __device__ void Score(int index, const Tile& tile, float (&scores)[2][4], float (&units)[4],
                        float (&value_scales)[4]) const {
    const float soft_cap = arguments_.attention.soft_cap;
    const float means[] = {MeanScore(own_[0].vector, index * kTileTokens),
                           MeanScore(own_[1].vector, index * kTileTokens)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int position = index * kTileTokens + TokenOf(i);
      const float key_scale = tile.keys.Scale(TokenOf(i));
      value_scales[i] = tile.values.Scale(TokenOf(i));
      const int exponent = Max(ExponentOf(value_scales[i]), -64);  // An unwritten scale is 0.
      units[i] = PowerOfTwo(kPeakWeightLog2 - exponent);
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        const OwnQuery& query = own_[q];
        float& score = scores[i / 2][2 * q + i % 2];
        score = fmaf(score * key_scale, query.factors.scale, means[q]);
        if (soft_cap != 0) score = tanhf(score) * (soft_cap * kLog2E);
        score = fmaf(query.factors.alibi_slope, position - query.position, score) + exponent;
        if (position < query.first_visible || position > query.position) score = kMasked;
      }
    }
  }

  // Turns one query's scores into weights, and brings its sums to their new maximum.
  __device__ void Weigh(int q, float (&scores)[4], const float (&units)[4]) {
    Normalizer& normalizer = segment_.normalizers[q];
    const float max =
        fmaxf(normalizer.max,
              MaxOverQuad(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]))));
    const float decay = ptx::Exp2(normalizer.max - max);
    normalizer = {max, normalizer.sum * decay};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = ptx::Exp2(scores[i] - max) * units[i];
      normalizer.sum += scores[i];
    }
#pragma unroll
    for (int chunk = 0; chunk < kSliceChunks; ++chunk) {
      segment_.values[chunk][2 * q] *= decay;
      segment_.values[chunk][2 * q + 1] *= decay;
    }
  }

  __device__ void SumValues(const TileSide& values, const uint32_t (&weights)[4]) {
    const int key_chunk = KeyChunk((lane_ % 8 + lane_ / 16 * 8) * 2 + lane_ / 8 % 2);
#pragma unroll
    for (int chunk = 0; chunk < kSliceChunks; chunk += 2) {
      if (chunk * kChunkHalves >= slice_.dims) continue;
      uint32_t b[4];
      if (arguments_.attention.layer.value_in_key) {
        ptx::LoadMatrices(b, values.halves + key_chunk + (slice_.first + chunk * kChunkHalves) * 2);
      } else {
        ptx::LoadTransposed(b, values.halves + ValueChunk(lane_ % 16, chunk + lane_ / 16));
      }
      ptx::MultiplyAdd(segment_.values[chunk], weights, b[0], b[1]);
      ptx::MultiplyAdd(segment_.values[chunk + 1], weights, b[2], b[3]);
    }
  }

  const AttentionArguments& arguments_;
  Slice slice_;
  int lane_;
  const uint4* queries_;  // The lane's row for LoadMatrices.
  int first_tile_;        // Of those that any of the warp's queries sees.
  int end_tile_;
  OwnQuery own_[2];
  Partial segment_;  // Each lane's sums of weights are over its own tokens.
};

}  // namespace kvkeep::cuda
