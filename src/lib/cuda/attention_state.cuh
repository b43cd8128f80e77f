// What attention's kernels share: their arguments, the state of a softmax over part of a context,
// and how two of those are merged. Scores are in units of log 2.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "lib/cuda/kernels.h"
#include "lib/cuda/ptx.cuh"
#include "lib/cuda/tile_reader.cuh"

namespace kvkeep::cuda {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kMasked = -std::numeric_limits<float>::infinity();

// The weight of the highest score. Weights are rounded to 16-bit floats, and this uses their range.
inline constexpr int kPeakWeightLog2 = 14;
inline constexpr float kPeakWeight = 1 << kPeakWeightLog2;

// Of a float that is not negative, and for the exponent of a normal one.
__device__ inline int ExponentOf(float x) { return (std::bit_cast<int32_t>(x) >> 23) - 127; }
__device__ inline float PowerOfTwo(int exponent) {
  return std::bit_cast<float>((exponent + 127) << 23);
}

struct alignas(8) Normalizer {
  float max = std::numeric_limits<float>::lowest();
  float sum = 0;
};

// What the two parts' sums of values count for. A part with no scores changes no bit of the other.
struct MergeWeights {
  float old_part;
  float new_part;

  __device__ float operator()(float merged, float next) const {
    return fmaf(next, new_part, merged * old_part);
  }
};

__device__ inline MergeWeights Merge(Normalizer& total, Normalizer next) {
  const float max = fmaxf(total.max, next.max);
  const MergeWeights weights{ptx::Exp2(total.max - max), ptx::Exp2(next.max - max)};
  total = {max, weights(total.sum, next.sum)};
  return weights;
}

// What attention's kernels are given, and hand on to each other. A vector is one head of one row.
struct alignas(8) QueryFactors {
  float scale;  // Turns a product of the query's halves into a score.
  float alibi_slope;
};

struct AttentionScratch {
  float* partial_values;            // [partial][head][value_dim]
  uint16_t* queries;                // [vector][key_dim] In the stored keys' basis.
  float* mean_terms;                // [vector][key_dim] Only if HasTurningMeans.
  Normalizer* partial_normalizers;  // [partial][head]
  QueryFactors* factors;            // [vector]
};

struct AttentionArguments {
  Attention attention;
  std::byte* const* pages;
  const float* sinks;
  const RowPartials* rows;
  const AttentionTask* tasks;  // Those of the kernel that is launched.
  AttentionScratch scratch;
  TileLayout tile_layout;
};

}  // namespace kvkeep::cuda
