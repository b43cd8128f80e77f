// Products of packed weights with 32-bit activations. An output's bits depend on its weight row and
// its input alone; never on the other tokens or the thread count. The views own nothing; team.h
// says how threads call a kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "lib/team/team.h"
#include "server/matmul/packed_weights.h"

namespace kvkeep::kernels {

// One contiguous vector for each token, `stride` elements apart.
template <typename T>
struct TokensView {
  T* data = nullptr;
  int64_t stride = 0;
  // If given, token t is vector `gather[t]`: the tokens that are routed to one expert.
  const int32_t* gather = nullptr;

  T* at(int64_t token) const { return data + (gather ? gather[token] : token) * stride; }
};

// outputs[token][row] = sum over columns of weights[row][column] * inputs[token][column].
struct Product {
  PackedWeights weights;
  int64_t tokens = 0;
  TokensView<const float> inputs;
  TokensView<float> outputs;  // Must not overlap `inputs`.
};

// Enough for any product with up to these numbers of columns and threads, and any number of tokens.
int64_t ProductScratchBytes(int64_t max_columns, int32_t threads);

// `scratch` is 64-byte aligned.
void Multiply(const Product& product, std::span<std::byte> scratch, Team& team);

}  // namespace kvkeep::kernels
