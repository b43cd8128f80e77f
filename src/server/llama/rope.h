// How a graph rotates queries and keys.
#pragma once

#include <ggml.h>
#include <llama.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "kvkeep/result.h"
#include "lib/attention/calibration.h"

namespace kvkeep {

// Radians for each position, of each pair of channels that a ROPE node rotates.
std::vector<float> RopeFrequencies(const ggml_tensor* rope);

// What it multiplies those channels by.
float RopeMagnitude(const ggml_tensor* rope);

// `keys` is what a node appends to the cache. The result is empty if they come from no RoPE node.
kernels::Rope RopeOfKeys(const ggml_tensor* keys, int32_t key_dim);

// Some models (Phi-3) have two sets of factors, and libllama picks one by the size of its context,
// which here is one step. A conversion may also list factors that libllama's graph has no place
// for, under `rope.kvkeep.divisors`: they are then both sets.
struct RopeFactorSets {
  static Result<RopeFactorSets> Read(const llama_model* model,
                                     std::span<const std::filesystem::path> files);

  std::span<const float> For(int32_t context_tokens) const {
    return context_tokens > original_tokens ? long_factors : short_factors;
  }

  // If the model states none, the threshold is its trained context, which is never exceeded.
  int64_t original_tokens = INT64_MAX;
  std::vector<float> short_factors;
  std::vector<float> long_factors;
};

// Puts into a graph the set that the served context calls for. Graphs that it has changed borrow
// it. Use it from one thread at a time.
class RopeFactors {
 public:
  // `values` is empty if the graph's own factors will do.
  explicit RopeFactors(std::span<const float> values) : values_(values.begin(), values.end()) {}

  // Call it for every node, before the graph runs.
  void Visit(ggml_tensor* node);

 private:
  std::vector<float> values_;
  ggml_tensor tensor_{};
};

}  // namespace kvkeep
