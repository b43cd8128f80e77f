#include "server/llama/row_operations.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <span>

#include "server/llama/rope.h"
#include "server/llama/tensors.h"
#include "server/matmul/rows.h"

namespace kvkeep {
namespace {

struct RowIndex {
  template <typename T = const float>
  T* In(const TensorView& tensor) const {
    return RowAt<T>(tensor, i1, i2, i3);
  }

  // In a tensor whose rows repeat to fill the node's shape.
  const float* Repeating(const TensorView& tensor) const {
    const auto wrap = [](int64_t index, int64_t size) {
      if (index < size) return index;
      return size == 1 ? 0 : index % size;
    };
    return RowAt<float>(tensor, wrap(i1, tensor.ne[1]), wrap(i2, tensor.ne[2]),
                        wrap(i3, tensor.ne[3]));
  }

  int64_t i1;
  int64_t i2;
  int64_t i3;
};

// Calls `body(first row, rows)`. If `joined`, that is as many as differ only in i1, and else one.
template <typename Body>
void ForEachRunIn(const int64_t* sizes, int64_t first, int64_t end, bool joined, const Body& body) {
  RowIndex row{};
  if (first > 0) row = {first % sizes[1], first / sizes[1] % sizes[2], first / sizes[1] / sizes[2]};
  for (int64_t left = end - first; left > 0;) {
    const int64_t rows = joined ? std::min(left, sizes[1] - row.i1) : 1;
    body(row, rows);
    left -= rows;
    row.i1 += rows;
    if (row.i1 < sizes[1]) continue;
    row.i1 = 0;
    if (++row.i2 < sizes[2]) continue;
    row.i2 = 0;
    ++row.i3;
  }
}

// A thread starts on the same share of every node's rows, and so finds its inputs in its own cache.
template <typename Body>
void ForEachRun(const TensorView& shape, bool joined, kernels::Team& team, const Body& body) {
  const int64_t* sizes = shape.ne.data();
  team.ForEachRange(
      sizes[1] * sizes[2] * sizes[3], kTaskFloats / sizes[0],
      [&](int64_t first, int64_t end) { ForEachRunIn(sizes, first, end, joined, body); });
}

float* OutputRow(const TensorView& node, float* output, RowIndex row) {
  return output + (row.In(node) - RowAt<const float>(node, 0));
}

// Calls `kernel(row, from, floats, to)` for the rows of `node` and of its first operand.
template <typename Kernel>
Operation ByRows(const ggml_tensor* node, Kernel kernel, bool joined = false) {
  return [=, to = TensorView(node), from = TensorView(node->src[0])](float* output,
                                                                     kernels::Team& team) {
    ForEachRun(to, joined, team, [&](RowIndex row, int64_t rows) {
      kernel(row, row.In(from), rows * to.ne[0], OutputRow(to, output, row));
    });
  };
}

// For a node that treats each element by itself. Rows that follow each other without a gap, in the
// node and in all its operands, go as one: a head may be short.
template <typename Kernel>
Operation Elementwise(const ggml_tensor* node, Kernel kernel) {
  const auto is_tight = [&](const ggml_tensor* tensor) {
    return tensor == nullptr ||
           (tensor->ne[1] == node->ne[1] && FloatStride(tensor, 1) == node->ne[0]);
  };
  return ByRows(node, kernel, is_tight(node) && is_tight(node->src[0]) && is_tight(node->src[1]));
}

// The second operand may have fewer rows, which then repeat.
Operation Binary(const ggml_tensor* node, decltype(&kernels::AddRows) kernel) {
  const ggml_tensor* second = node->src[1];
  if (second == nullptr || !HasFloatRows(second) || second->ne[0] != node->ne[0]) return {};
  return Elementwise(node, [kernel, right = TensorView(second)](RowIndex row, const float* from,
                                                                int64_t floats, float* to) {
    kernel(from, row.Repeating(right), floats, to);
  });
}

// Without a second operand, gate and up are the halves of one row.
Operation Glu(const ggml_tensor* node) {
  if (ggml_get_glu_op(node) != GGML_GLU_OP_SWIGLU) return {};
  if (node->src[1] != nullptr) return Binary(node, kernels::SwiGlu);
  const int64_t gate = node->op_params[1] != 0 ? node->ne[0] : 0;
  return ByRows(node, [=](RowIndex, const float* from, int64_t floats, float* to) {
    kernels::SwiGlu(from + gate, from + floats - gate, floats, to);
  });
}

Operation Norm(const ggml_tensor* node, decltype(&kernels::RmsNorm) kernel) {
  const auto epsilon = std::bit_cast<float>(node->op_params[0]);
  return ByRows(node, [=](RowIndex, const float* from, int64_t floats, float* to) {
    kernel(from, floats, epsilon, to);
  });
}

// The second operand has one factor for each row.
Operation ScaleEachRow(const ggml_tensor* node) {
  if (node->src[1]->type != GGML_TYPE_F32 || node->src[1]->ne[0] != 1) return {};
  return ByRows(node, [factors = TensorView(node->src[1])](RowIndex row, const float* from,
                                                           int64_t floats, float* to) {
    kernels::ScaleRow(from, *row.Repeating(factors), floats, to);
  });
}

Operation Scale(const ggml_tensor* node) {
  const auto factor = std::bit_cast<float>(node->op_params[0]);
  const auto bias = std::bit_cast<float>(node->op_params[1]);
  if (bias != 0) return {};
  return Elementwise(node, [=](RowIndex, const float* from, int64_t floats, float* to) {
    kernels::ScaleRow(from, factor, floats, to);
  });
}

Operation Square(const ggml_tensor* node) {
  return Elementwise(node, [](RowIndex, const float* from, int64_t floats, float* to) {
    kernels::MultiplyRows(from, from, floats, to);
  });
}

Operation Unary(const ggml_tensor* node) {
  using enum kernels::Activation;
  static const std::map<ggml_unary_op, kernels::Activation> kActivations = {
      {GGML_UNARY_OP_SILU, kSilu},
      {GGML_UNARY_OP_SIGMOID, kSigmoid},
      {GGML_UNARY_OP_SOFTPLUS, kSoftplus},
      {GGML_UNARY_OP_RELU, kRelu}};
  const auto found = kActivations.find(ggml_get_unary_op(node));
  if (found == kActivations.end()) return {};
  return Elementwise(
      node, [activation = found->second](RowIndex, const float* from, int64_t floats, float* to) {
        kernels::Activate(activation, from, floats, to);
      });
}

// The node has its operand's floats in order, but may have another shape.
Operation MakeContiguous(const ggml_tensor* node) {
  const TensorView from = node->src[0];
  const bool joined = FloatStride(from, 1) == from.ne[0];
  return [=](float* output, kernels::Team& team) {
    ForEachRun(from, joined, team, [&](RowIndex row, int64_t rows) {
      const int64_t index = (row.i3 * from.ne[2] + row.i2) * from.ne[1] + row.i1;
      std::copy_n(row.In(from), rows * from.ne[0], output + index * from.ne[0]);
    });
  };
}

Operation RepeatRows(const ggml_tensor* node) {
  if (node->src[0]->ne[0] != node->ne[0]) return {};
  return
      [to = TensorView(node), from = TensorView(node->src[0])](float* output, kernels::Team& team) {
        ForEachRun(to, /*joined=*/false, team, [&](RowIndex row, int64_t /*rows*/) {
          std::copy_n(row.Repeating(from), to.ne[0], OutputRow(to, output, row));
        });
      };
}

Operation AroundRecurrences(const ggml_tensor* node) {
  switch (node->op) {
    case GGML_OP_MUL:
      return ScaleEachRow(node);
    case GGML_OP_SCALE:
      return Scale(node);
    case GGML_OP_SQR:
      return Square(node);
    case GGML_OP_UNARY:
      return Unary(node);
    case GGML_OP_L2_NORM:
      return Norm(node, kernels::L2Norm);
    case GGML_OP_CONT:
      return MakeContiguous(node);
    case GGML_OP_REPEAT:
      return RepeatRows(node);
    default:
      return {};
  }
}

}  // namespace

void RowOperations::BeginStep() {
  for (RopeAngles& angles : angles_) angles.filled = false;
}

Operation RowOperations::For(const ggml_tensor* node) {
  if (node->src[0] == nullptr || !HasFloatRows(node) || !HasFloatRows(node->src[0])) return {};
  if (has_state_) {
    if (Operation operation = AroundRecurrences(node)) return operation;
  }
  switch (node->op) {
    case GGML_OP_ADD:
      return Binary(node, kernels::AddRows);
    case GGML_OP_MUL:
      return Binary(node, kernels::MultiplyRows);
    case GGML_OP_GLU:
      return Glu(node);
    case GGML_OP_RMS_NORM:
      return Norm(node, kernels::RmsNorm);
    case GGML_OP_ROPE:
      return Rope(node);
    default:
      return {};
  }
}

// Rows are [token][head].
Operation RowOperations::Rope(const ggml_tensor* node) {
  const int32_t mode = node->op_params[2];
  const bool by_the_steps_positions = node->src[1]->op == GGML_OP_NONE;
  if (!by_the_steps_positions || (mode != GGML_ROPE_TYPE_NORMAL && mode != GGML_ROPE_TYPE_NEOX))
    return {};
  RopeAngles& angles = AnglesOf(node);
  const int64_t channels = 2 * std::ssize(angles.frequencies);
  angles.table.resize(std::max<size_t>(angles.table.size(), node->ne[2] * 2 * channels));
  return [=, &angles, result = TensorView(node), input = TensorView(node->src[0]),
          positions = RowAt<const int32_t>(node->src[1], 0)](float* output, kernels::Team& team) {
    if (!angles.filled) Fill(angles, {positions, static_cast<size_t>(result.ne[2])}, team);
    ForEachRun(result, /*joined=*/false, team, [&](RowIndex row, int64_t /*rows*/) {
      const float* from = row.In(input);
      float* to = OutputRow(result, output, row);
      const float* cosines = angles.table.data() + row.i2 * 2 * channels;
      kernels::Rotate(from, cosines, cosines + channels, channels, angles.interleaved, to);
      if (from != to) std::copy(from + channels, from + result.ne[0], to + channels);
    });
  };
}

RowOperations::RopeAngles& RowOperations::AnglesOf(const ggml_tensor* rope) {
  const std::span settings = rope->op_params;
  std::span<const float> factors;
  if (rope->src[2] != nullptr) factors = {RowAt<float>(rope->src[2], 0), size_t(settings[1] / 2)};
  for (RopeAngles& angles : angles_) {
    if (std::ranges::equal(angles.settings, settings) &&
        std::ranges::equal(std::as_bytes(std::span(angles.factors)), std::as_bytes(factors))) {
      return angles;
    }
  }
  return angles_.emplace_back(RopeAngles{.settings = {settings.begin(), settings.end()},
                                         .factors = {factors.begin(), factors.end()},
                                         .frequencies = RopeFrequencies(rope),
                                         .magnitude = RopeMagnitude(rope),
                                         .interleaved = settings[2] == GGML_ROPE_TYPE_NORMAL});
}

void RowOperations::Fill(RopeAngles& angles, std::span<const int32_t> positions,
                         kernels::Team& team) {
  const int64_t pairs = std::ssize(angles.frequencies);
  team.ForEachNear(std::ssize(positions), [&](int64_t token) {
    const auto position = static_cast<float>(positions[token]);
    float* cosines = angles.table.data() + token * 4 * pairs;
    float* sines = cosines + 2 * pairs;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float angle = position * angles.frequencies[pair];
      const int64_t low = angles.interleaved ? 2 * pair : pair;
      const int64_t high = low + (angles.interleaved ? 1 : pairs);
      cosines[low] = cosines[high] = std::cos(angle) * angles.magnitude;
      sines[high] = std::sin(angle) * angles.magnitude;
      sines[low] = -sines[high];
    }
  });
  angles.filled = true;
}

}  // namespace kvkeep
