// What attention's kernels are given, and hand on to each other. A vector is one head of one row.
#pragma once

#include <cstdint>

#include "lib/cuda/attention.h"
#include "lib/cuda/softmax.cuh"
#include "lib/cuda/tile_reader.cuh"

namespace kvkeep::cuda {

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
