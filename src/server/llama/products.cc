#include "server/llama/products.h"

#include <ggml-cpu.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "lib/base/check.h"
#include "server/llama/runtime.h"
#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

constexpr int64_t kTileTokens = 32;
constexpr int64_t kTileRows = 16;

const ggml_type_traits_cpu& Traits(ggml_type type) {
  static const auto get = KVKEEP_GGML_CPU_FUNCTION(ggml_get_type_traits_cpu);
  return *get(type);
}

// The size of one input in the form that ggml's dot product for `type` takes.
int64_t ConvertedBytes(ggml_type type, int64_t columns) {
  return GGML_PAD(ggml_row_size(Traits(type).vec_dot_type, columns), 64);
}

// Whether more rows can lie at the matrix's end. MXFP4 may be padded there to a whole cache line,
// which 64 times as many rows never are.
bool CanBeContinued(const kernels::WeightShape& shape) {
  return shape.rows % kernels::kJoinedRows == 0 &&
         kernels::PackedBytes({shape.format, 64 * shape.rows, shape.columns}) ==
             64 * kernels::PackedBytes(shape);
}

// For types with no tuned kernel. ggml picks among several kernels by the batch size; its dot
// product of one row with one input always adds in the same order.
void MultiplyByRows(const TensorView& matrices, ggml_type type, const std::byte* rows,
                    const kernels::Product& product, std::byte* scratch, kernels::Team& team) {
  const ggml_type_traits_cpu& traits = Traits(type);
  const ggml_from_float_t convert = Traits(traits.vec_dot_type).from_float;
  const int64_t input_bytes = ConvertedBytes(type, matrices.ne[0]);
  const int64_t columns = matrices.ne[0];
  for (int64_t first = 0; first < product.tokens; first += kTileTokens) {
    const int64_t tokens = std::min(kTileTokens, product.tokens - first);
    team.ForEach(tokens, [&](int64_t token) {
      convert(product.inputs.at(first + token), scratch + token * input_bytes, columns);
    });
    team.ForEachNear((matrices.ne[1] + kTileRows - 1) / kTileRows, [&](int64_t tile) {
      const int64_t end = std::min((tile + 1) * kTileRows, matrices.ne[1]);
      for (int64_t token = 0; token < tokens; ++token) {
        float* output = product.outputs.at(first + token);
        for (int64_t row = tile * kTileRows; row < end; ++row) {
          traits.vec_dot(static_cast<int>(columns), output + row, 0, rows + row * matrices.nb[1], 0,
                         scratch + token * input_bytes, 0, 1);
        }
      }
    });
  }
}

}  // namespace

Result<Operation> Products::Prepare(const ggml_tensor* node) {
  const ggml_tensor* matrices = node->src[0];
  const ggml_tensor* inputs = node->src[1];
  const bool by_experts = node->op == GGML_OP_MUL_MAT_ID;
  if (!HasFloatRows(inputs) || matrices->nb[0] != ggml_type_size(matrices->type) ||
      Traits(matrices->type).vec_dot == nullptr ||
      (by_experts && inputs->nb[2] % inputs->nb[1] != 0)) {
    return Fail(ErrorCode::kUnsupported, "has operands of an unsupported type or layout");
  }
  const std::span<const kernels::PackedWeights> packed = weights_.Find(matrices);
  Reserve(packed.empty() ? kTileTokens * ConvertedBytes(matrices->type, matrices->ne[0])
                         : kernels::ProductScratchBytes(matrices->ne[0], threads_));
  const Operands operands{.matrices = matrices,
                          .type = matrices->type,
                          .packed = packed,
                          .first_packed = packed.empty() ? kernels::PackedWeights() : packed[0],
                          .inputs = inputs,
                          .outputs = node};
  if (!by_experts) return std::bind_front(&Products::Multiply, this, operands);

  const size_t choices = std::max<size_t>(input_rows_.size(), ggml_nelements(node->src[2]));
  input_rows_.resize(choices);
  output_rows_.resize(choices);
  expert_ends_.reserve(matrices->ne[2]);
  return std::bind_front(&Products::MultiplyByExperts, this, operands, TensorView(node->src[2]));
}

std::optional<kernels::PackedWeights> Products::Join(
    std::span<const ggml_tensor* const> nodes) const {
  if (nodes.size() > kMaxJoined) return std::nullopt;
  std::optional<kernels::PackedWeights> whole;
  for (const ggml_tensor* node : nodes) {
    if (node->op != GGML_OP_MUL_MAT) return std::nullopt;
    const ggml_tensor* inputs = node->src[1];
    const std::span<const kernels::PackedWeights> packed = weights_.Find(node->src[0]);
    if (packed.size() != 1 || inputs != nodes[0]->src[1] || !HasFloatRows(inputs) ||
        !ggml_is_matrix(inputs)) {
      return std::nullopt;
    }
    if (!whole) {
      whole = packed[0];
    } else if (packed[0].shape.format == whole->shape.format && CanBeContinued(whole->shape) &&
               packed[0].data == whole->data + kernels::PackedBytes(whole->shape)) {
      whole->shape.rows += packed[0].shape.rows;
    } else {
      return std::nullopt;
    }
  }
  return whole;
}

Operation Products::PrepareJoined(std::span<const ggml_tensor* const> nodes) {
  const ggml_tensor* inputs = nodes[0]->src[1];
  const std::optional<kernels::PackedWeights> weights = Join(nodes);
  KVKEEP_CHECK(weights.has_value());
  Reserve(kernels::ProductScratchBytes(inputs->ne[0], threads_));
  const kernels::Product prepared{.weights = *weights,
                                  .tokens = inputs->ne[1],
                                  .inputs = {RowAt<float>(inputs, 0), FloatStride(inputs, 1)},
                                  .outputs = {nullptr, FloatStride(nodes[0], 1)}};
  std::array<kernels::JoinedOutputs, kMaxJoined - 1> joined;
  int64_t rows = 0;
  for (size_t i = 1; i < nodes.size(); ++i) {
    rows += nodes[i - 1]->ne[0];
    joined[i - 1] = {rows, {RowAt<float>(nodes[i], 0), FloatStride(nodes[i], 1)}};
  }
  return [this, prepared, joined, count = nodes.size() - 1](float* output, kernels::Team& team) {
    kernels::Product product = prepared;
    product.outputs.data = output;
    product.joined = std::span(joined).first(count);
    kernels::Multiply(product, scratch_.bytes(), team);
  };
}

void Products::Reserve(int64_t scratch_bytes) {
  if (std::ssize(scratch_.bytes()) < scratch_bytes) scratch_ = kernels::Buffer(scratch_bytes);
}

// Inputs are [i3][i2][token][column]. Where there are fewer matrices, neighbours share one.
void Products::Multiply(const Operands& operands, float* output, kernels::Team& team) {
  const TensorView& matrices = operands.matrices;
  const TensorView& inputs = operands.inputs;
  for (int64_t i3 = 0; i3 < inputs.ne[3]; ++i3) {
    for (int64_t i2 = 0; i2 < inputs.ne[2]; ++i2) {
      float* outputs =
          output + i2 * FloatStride(operands.outputs, 2) + i3 * FloatStride(operands.outputs, 3);
      MultiplySlice(operands, i2 * matrices.ne[2] / inputs.ne[2],
                    i3 * matrices.ne[3] / inputs.ne[3],
                    {.tokens = inputs.ne[1],
                     .inputs = {RowAt<float>(inputs, 0, i2, i3), FloatStride(inputs, 1)},
                     .outputs = {outputs, FloatStride(operands.outputs, 1)}},
                    team);
    }
  }
}

// Inputs are [token][choice, or one for all][column], and outputs [token][choice][row].
void Products::MultiplyByExperts(const Operands& operands, const TensorView& ids, float* output,
                                 kernels::Team& team) {
  const TensorView& inputs = operands.inputs;
  Route(operands, ids);
  const int64_t choices = ids.ne[0] * ids.ne[1];
  for (int32_t expert = 0, begin = 0; begin < choices; ++expert) {
    const int32_t end = expert_ends_[expert];
    if (end == begin) continue;
    MultiplySlice(operands, expert, 0,
                  {.tokens = end - begin,
                   .inputs = {RowAt<float>(inputs, 0), FloatStride(inputs, 1), &input_rows_[begin]},
                   .outputs = {output, FloatStride(operands.outputs, 1), &output_rows_[begin]}},
                  team);
    begin = end;
  }
}

// A counting sort: each expert's start moves to its end as its choices are placed.
void Products::Route(const Operands& operands, const TensorView& ids) {
  const TensorView& inputs = operands.inputs;
  const auto for_each_choice = [&](const auto& visit) {
    for (int64_t token = 0; token < ids.ne[1]; ++token) {
      for (int64_t choice = 0; choice < ids.ne[0]; ++choice) {
        visit(token, choice, expert_ends_[RowAt<int32_t>(ids, token)[choice]]);
      }
    }
  };
  expert_ends_.assign(operands.matrices.ne[2], 0);
  for_each_choice([](int64_t, int64_t, int32_t& count) { ++count; });
  std::exclusive_scan(expert_ends_.begin(), expert_ends_.end(), expert_ends_.begin(), 0);
  for_each_choice([&](int64_t token, int64_t choice, int32_t& next) {
    input_rows_[next] = token * (inputs.nb[2] / inputs.nb[1]) + choice % inputs.ne[1];
    output_rows_[next++] = token * ids.ne[0] + choice;
  });
}

void Products::MultiplySlice(const Operands& operands, int64_t i2, int64_t i3,
                             kernels::Product product, kernels::Team& team) {
  if (operands.packed.empty()) {
    MultiplyByRows(operands.matrices, operands.type, RowAt<std::byte>(operands.matrices, 0, i2, i3),
                   product, scratch_.bytes().data(), team);
    return;
  }
  product.weights = i2 == 0 ? operands.first_packed : operands.packed[i2];
  kernels::Multiply(product, scratch_.bytes(), team);
}

}  // namespace kvkeep
