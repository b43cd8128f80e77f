#include "server/llama/node_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "lib/base/float16.h"
#include "server/llama/state_nodes.h"
#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

// Relative. ggml rounds a product's inputs to 8 bits, and sums attention's values in 16.
constexpr double kMaxProductError = 0.05;
constexpr double kMaxAttentionError = 0.01;
constexpr double kMaxRowError = 0.001;

// ggml's attention rounds its queries like this, which matters where keys are huge.
void RoundToHalves(const ggml_tensor* queries) {
  for (int64_t head = 0; head < queries->ne[2]; ++head) {
    for (int64_t row = 0; row < queries->ne[1]; ++row) {
      for (float& value : std::span(RowAt<float>(queries, row, head), queries->ne[0])) {
        value = ggml_fp16_to_fp32(ggml_fp32_to_fp16(value));
      }
    }
  }
}

template <typename T>
double LargestRowNorm(const ggml_tensor* rows) {
  double largest = 0;
  for (int64_t i = 0; i < ggml_nrows(rows); ++i) {
    const int64_t matrix = i / rows->ne[1];
    const T* row = RowAt<T>(rows, i % rows->ne[1], matrix % rows->ne[2], matrix / rows->ne[2]);
    double squares = 0;
    for (const float value : std::span(row, rows->ne[0])) squares += double{value} * value;
    largest = std::max(largest, squares);
  }
  return std::sqrt(largest);
}

// Our scores are rounded relative to the sizes of their query and key. In a layer with huge
// channels that is no fault, and can pass kMaxAttentionError. An output of zeros must still fail.
double MaxErrorOfAttention(const ggml_tensor* node) {
  const double largest_score = std::bit_cast<float>(node->op_params[0]) *
                               LargestRowNorm<float>(node->src[0]) *
                               LargestRowNorm<Float16>(node->src[1]);
  return std::clamp(0x1p-13 * largest_score, kMaxAttentionError, 0.5);
}

// A node that is a view may have gaps between its rows.
void MoveRows(ggml_tensor* node, void* destination) {
  const ggml_tensor from = *node;
  node->data = destination;
  for (int64_t i3 = 0; i3 < node->ne[3]; ++i3) {
    for (int64_t i2 = 0; i2 < node->ne[2]; ++i2) {
      for (int64_t i1 = 0; i1 < node->ne[1]; ++i1) {
        std::copy_n(RowAt<float>(&from, i1, i2, i3), node->ne[0], RowAt<float>(node, i1, i2, i3));
      }
    }
  }
}

double RelativeError(std::span<const float> actual, const float* expected) {
  double error = 0;
  double norm = std::numeric_limits<double>::min();
  for (size_t index = 0; index < actual.size(); ++index) {
    const double reference = expected[index];
    error += (actual[index] - reference) * (actual[index] - reference);
    norm += reference * reference;
  }
  return std::sqrt(error / norm);
}

}  // namespace

bool NodeCheck::Before(ggml_tensor* node) {
  if (!status_) return false;
  status_ = OperationFor(node).map([&](Operation operation) { pending_ = std::move(operation); });
  if (!status_ || !pending_) return false;
  if (!IsAppend(node) && !JoinsState(node)) {
    expected_.assign(ggml_nbytes(node) / sizeof(float), 0);
    destination_ = std::exchange(node->data, expected_.data());
  }
  return true;
}

void NodeCheck::After(ggml_tensor* node) {
  kernels::Team team(1);
  if (IsAppend(node)) {  // The attention that reads the pages checks them.
    pending_(nullptr, team);
    return;
  }
  if (JoinsState(node)) {  // And the convolution checks this.
    staged_[node].resize(ggml_nelements(node));
    pending_(staged_[node].data(), team);
    return;
  }
  const bool attends = node->op == GGML_OP_FLASH_ATTN_EXT;
  if (attends) RoundToHalves(node->src[0]);
  if (IsProduct(node) || node->op == GGML_OP_GET_ROWS) weights_.MoveReader(node->src[0]);

  std::vector<float> output(IsScan(node) ? ScanOutputFloats(node) : expected_.size());
  pending_(output.data(), team);
  const double error = RelativeError(output, expected_.data());
  MoveRows(node, destination_);
  const double limit = attends           ? MaxErrorOfAttention(node)
                       : IsProduct(node) ? kMaxProductError
                                         : kMaxRowError;
  if (error <= limit) return;
  const std::string problem = std::isnan(error)
                                  ? "gives values that are not finite"
                                  : fmt::format("differs from llama.cpp's by {:.0f}%", 100 * error);
  status_ = Fail(NodeError(node, problem));
}

Result<Operation> NodeCheck::OperationFor(ggml_tensor* node) {
  if (node->op != GGML_OP_SSM_CONV) return operations_.For(node);
  ggml_tensor* concat = node->src[0];
  void* const joined = std::exchange(concat->data, staged_.at(concat).data());
  Result<Operation> operation = operations_.For(node);
  concat->data = joined;
  return operation;
}

Status NodeCheck::Finish() {
  if (status_) weights_.PackRest();
  return status_;
}

}  // namespace kvkeep
