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

// Matrices that follow each other in memory can be multiplied as one, if all but the last have a
// multiple of this many rows.
inline constexpr int64_t kJoinedRows = 32;

// Where the outputs of a later one of them go.
struct JoinedOutputs {
  int64_t first_row = 0;
  TokensView<float> outputs;
};

// outputs[token][row] = sum over columns of weights[row][column] * inputs[token][column].
struct Product {
  PackedWeights weights;
  int64_t tokens = 0;
  TokensView<const float> inputs;
  TokensView<float> outputs;              // Must not overlap `inputs`.
  std::span<const JoinedOutputs> joined;  // In rising order.
};

// Enough for any product with up to these numbers of columns and threads, and any number of tokens.
int64_t ProductScratchBytes(int64_t max_columns, int32_t threads);

// `scratch` is 64-byte aligned.
void Multiply(const Product& product, std::span<std::byte> scratch, Team& team);

}  // namespace kvkeep::kernels
