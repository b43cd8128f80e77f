#include "server/llama/recurrences.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "server/llama/state_nodes.h"

namespace kvkeep {
namespace {

// `tensor` is [row][head][dimension].
kernels::HeadsView<const float> HeadsOf(const ggml_tensor* tensor) {
  return {RowAt<float>(tensor, 0), FloatStride(tensor, 2), FloatStride(tensor, 1)};
}

// ggml may give the inputs' memory to another node as soon as the CONCAT has run, even to the
// convolution. So they wait in the CONCAT's, as [row][channel].
Operation StageInputs(const ggml_tensor* concat) {
  return [inputs = TensorView(concat->src[1])](float* output, kernels::Team& team) {
    const int64_t channels = inputs.ne[1];
    team.ForEachRange(inputs.ne[0], kTaskFloats / channels, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        std::copy_n(RowAt<float>(inputs, 0) + row * FloatStride(inputs, 0), channels,
                    output + row * channels);
      }
    });
  };
}

// These describe a node, but for its sequences and the address of its outputs.

kernels::Convolution ConvolutionOf(const ggml_tensor* node) {
  const ggml_tensor* weights = node->src[1];
  const int64_t channels = weights->ne[1];
  return {.channels = channels,
          .width = weights->ne[0],
          .weights = RowAt<float>(weights, 0),
          .inputs = {RowAt<float>(node->src[0], 0), channels},
          .outputs = {nullptr, channels}};
}

kernels::SelectiveScan SelectiveScanOf(const ggml_tensor* node) {
  const ggml_tensor* x = node->src[1];
  const ggml_tensor* dt = node->src[2];
  const ggml_tensor* a = node->src[3];
  const ggml_tensor* b = node->src[4];
  return {.heads = x->ne[1],
          .head_dim = x->ne[0],
          .state_dim = b->ne[0],
          .groups = b->ne[1],
          .a = RowAt<float>(a, 0),
          .a_per_element = a->ne[0] > 1,
          .x = HeadsOf(x),
          .dt = {RowAt<float>(dt, 0), FloatStride(dt, 1), 1},
          .b = HeadsOf(b),
          .c = HeadsOf(node->src[5]),
          .outputs = {nullptr, x->ne[1] * x->ne[0], x->ne[0]}};
}

kernels::DeltaRule DeltaRuleOf(const ggml_tensor* node) {
  const ggml_tensor* values = node->src[2];
  return {.heads = values->ne[1],
          .head_dim = values->ne[0],
          .key_heads = node->src[1]->ne[1],
          .gate_per_channel = node->src[3]->ne[0] > 1,
          .queries = HeadsOf(node->src[0]),
          .keys = HeadsOf(node->src[1]),
          .values = HeadsOf(values),
          .gates = HeadsOf(node->src[3]),
          .betas = HeadsOf(node->src[4]),
          .outputs = {nullptr, values->ne[1] * values->ne[0], values->ne[0]}};
}

int64_t TokensOf(const ggml_tensor* node) {
  if (node->op == GGML_OP_CONCAT) return node->src[1]->ne[0];
  return node->op == GGML_OP_SSM_CONV ? node->ne[1] : node->src[1]->ne[2];
}

}  // namespace

void Recurrences::BeginStep(std::span<const StepSequence> step) {
  for (auto& sequences : sequences_) sequences.clear();
  positions_.clear();
  rows_ = 0;
  slots_used_ = 0;
  for (const StepSequence& sequence : step) {
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      const StatePlacement& layer = layout_.state_layers()[slots_[slot].layer];
      const int64_t offset = layer.offset_bytes + slots_[slot].offset_bytes;
      const auto [before, after] = sequence.states[layer.group];
      sequences_[slot].push_back(
          {.first_row = rows_,
           .tokens = std::ssize(sequence.tokens),
           .before = before != nullptr ? reinterpret_cast<const float*>(before + offset) : nullptr,
           .after = reinterpret_cast<float*>(after + offset)});
    }
    positions_.push_back({.first = sequence.first_position});
    rows_ += std::ssize(sequence.tokens);
  }
}

Result<Operation> Recurrences::For(const ggml_tensor* node) {
  if (TokensOf(node) != rows_) {
    return Fail(ErrorCode::kUnsupported, "does not have one row for each token");
  }
  if (node->op == GGML_OP_CONCAT) return StageInputs(node);
  if (node->op == GGML_OP_SSM_CONV) return Bind(ConvolutionOf(node), kernels::Convolve);
  if (node->op == GGML_OP_SSM_SCAN) return Bind(SelectiveScanOf(node), kernels::Scan);
  return Bind(DeltaRuleOf(node), kernels::Scan);
}

template <typename Call>
Operation Recurrences::Bind(const Call& call, void (*kernel)(const Call&, kernels::Team&)) {
  return [=, this, &sequences = sequences_.at(slots_used_++)](float* output, kernels::Team& team) {
    Call bound = call;
    bound.sequences = sequences;
    bound.outputs.data = output;
    kernel(bound, team);
    FindOverflows(sequences, output, call.outputs.row_stride, team);
  };
}

// Every float of a new state is a factor in the last row of outputs, and no product with NaN or
// infinity is finite. So that row vouches for a state that may be a hundred times its size.
void Recurrences::FindOverflows(Sequences sequences, const float* outputs, int64_t row_floats,
                                kernels::Team& team) {
  team.ForEachNear(std::ssize(sequences), [&](int64_t index) {
    const auto is_finite = [&](int64_t token) {
      const float* row = outputs + (sequences[index].first_row + token) * row_floats;
      return std::all_of(row, row + row_floats, [](float value) { return std::isfinite(value); });
    };
    if (is_finite(sequences[index].tokens - 1)) return;
    int32_t token = 0;
    while (is_finite(token)) ++token;
    Positions& positions = positions_[index];
    positions.overflow = std::min(positions.overflow, positions.first + token);
  });
}

Status Recurrences::SequenceStatus(size_t index) const {
  const int32_t position = positions_[index].overflow;
  if (position == INT32_MAX) return {};
  return Fail(
      ErrorCode::kUnsupported,
      fmt::format("the recurrent state at position {} overflows: it is NaN or infinite", position));
}

}  // namespace kvkeep
