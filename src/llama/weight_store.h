// A model's matrices, repacked for the tuned kernels where their type has one. Owns the packed
// copies; the mapped originals leave memory. Immutable, and safe to share between threads.
#pragma once

#include <ggml.h>

#include <span>
#include <unordered_map>
#include <vector>

#include "kernels/buffer.h"
#include "kernels/packed_weights.h"

namespace kvkeep {

class WeightStore {
 public:
  // `matrices` are weights that are mapped from their file.
  explicit WeightStore(std::span<const ggml_tensor* const> matrices);

  bool has_low_bit_weights() const;

  // One entry for each expert or head of `tensor`; none if it is not packed.
  std::span<const kernels::PackedWeights> Find(const ggml_tensor* tensor) const;

 private:
  kernels::Buffer buffer_;
  // By the original's address, which tied input and output embeddings share.
  std::unordered_map<const void*, std::vector<kernels::PackedWeights>> packed_;
};

}  // namespace kvkeep
