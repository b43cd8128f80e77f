// ggml's MUL_MAT and MUL_MAT_ID, with each output's bits independent of the other tokens and of the
// thread count. Owns the scratch for them, so it runs one product at a time.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kvkeep/result.h"
#include "lib/memory/buffer.h"
#include "server/llama/operation.h"
#include "server/llama/tensors.h"
#include "server/llama/weight_store.h"
#include "server/matmul/product.h"

namespace kvkeep {

class Products {
 public:
  // Borrows `weights`.
  Products(const WeightStore& weights, int32_t threads) : weights_(weights), threads_(threads) {}

  // Call it while no product runs. The operation borrows this object.
  Result<Operation> Prepare(const ggml_tensor* node);

  // The weights of `nodes` as one matrix, if they are all plain products of one input and their
  // packed weights follow each other. Up to kMaxJoined nodes.
  static constexpr size_t kMaxJoined = 3;
  std::optional<kernels::PackedWeights> Join(std::span<const ggml_tensor* const> nodes) const;

  // As Prepare, for nodes that can be joined. The operation stands for the first, and writes the
  // others' results in their own places.
  Operation PrepareJoined(std::span<const ggml_tensor* const> nodes);

  int64_t scratch_bytes() const { return std::ssize(scratch_.bytes()); }

 private:
  struct Operands {
    TensorView matrices;
    ggml_type type;  // Of the matrices.
    std::span<const kernels::PackedWeights> packed;
    kernels::PackedWeights first_packed;  // A copy, so that most products need not look there.
    TensorView inputs;
    TensorView outputs;
  };

  void Reserve(int64_t scratch_bytes);
  void Multiply(const Operands& operands, float* output, kernels::Team& team);
  // `ids` are [token][choice].
  void MultiplyByExperts(const Operands& operands, const TensorView& ids, float* output,
                         kernels::Team& team);
  void Route(const Operands& operands, const TensorView& ids);
  // `product` lacks its weights, which are matrix [i3][i2].
  void MultiplySlice(const Operands& operands, int64_t i2, int64_t i3, kernels::Product product,
                     kernels::Team& team);

  const WeightStore& weights_;
  int32_t threads_;
  kernels::Buffer scratch_;

  // Each choice of an expert by a token, sorted by expert.
  std::vector<int32_t> expert_ends_;  // [expert] Where its choices end.
  std::vector<int32_t> input_rows_;   // [choice]
  std::vector<int32_t> output_rows_;  // [choice]
};

}  // namespace kvkeep
