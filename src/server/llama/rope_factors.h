// Some models (Phi-3) have two sets of RoPE factors, and libllama picks one by the size of its
// context, which here is one step. This puts in the set that the model's context calls for.
#pragma once

#include <llama.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep {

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

// Graphs that it has changed borrow it. Use it from one thread at a time.
class RopeFactors {
 public:
  explicit RopeFactors(std::span<const float> values) : values_(values.begin(), values.end()) {}

  // Empty if the model has no choice of factors.
  std::span<const float> values() const { return values_; }

  // Call it for every node, before the graph runs.
  void Visit(ggml_tensor* node);

 private:
  std::vector<float> values_;
  ggml_tensor tensor_{};
};

}  // namespace kvkeep
