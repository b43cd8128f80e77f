#include "server/llama/state_nodes.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "server/llama/tensors.h"
#include "server/scan/scan.h"

namespace kvkeep {
namespace {

// Whether `tensor` views state, or the part of a node's result that holds some.
bool HoldsState(const ggml_tensor* tensor) {
  const ggml_tensor* root = Root(tensor);
  if (StateBehind(tensor) != nullptr || JoinsState(root)) return true;
  return IsScan(root) &&
         tensor->view_offs + ggml_nbytes(tensor) > ScanOutputFloats(root) * sizeof(float);
}

bool IsFloatArray(const ggml_tensor* tensor) {
  return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor);
}

// The inputs are transposed, so that each token's channels lie together.
bool IsPlainConvolution(const ggml_tensor* node) {
  const ggml_tensor* joined = node->src[0];
  return JoinsState(joined) && joined->op_params[0] == 0 && joined->src[1]->type == GGML_TYPE_F32 &&
         joined->src[1]->nb[1] == sizeof(float) &&
         joined->src[0]->ne[0] == node->src[1]->ne[0] - 1 && IsFloatArray(node->src[1]);
}

bool IsPlainScan(const ggml_tensor* node) {
  const std::span operands = std::span(node->src).first(6);
  if (StateBehind(StateInput(node)) == nullptr || !std::ranges::all_of(operands, HasFloatRows)) {
    return false;
  }
  if (node->op == GGML_OP_SSM_SCAN) {  // State, inputs, time steps, decay rates, B, C.
    const ggml_tensor* inputs = operands[1];
    return inputs->ne[1] % operands[4]->ne[1] == 0 && IsFloatArray(operands[3]) &&
           FloatStride(inputs, 1) == inputs->ne[0] &&
           (operands[3]->ne[0] == 1 || inputs->ne[0] == 1);
  }
  // Queries, keys, values, gates, betas, state.
  const ggml_tensor* values = operands[2];
  return ggml_are_same_shape(operands[0], operands[1]) && operands[1]->ne[0] == values->ne[0] &&
         values->ne[1] % operands[1]->ne[1] == 0;
}

}  // namespace

const ggml_tensor* StateBehind(const ggml_tensor* tensor) {
  const ggml_tensor* root = Root(tensor);
  if (root->op == GGML_OP_GET_ROWS) root = Root(root->src[0]);
  return InState(root) ? root : nullptr;
}

const ggml_tensor* StateInput(const ggml_tensor* recurrence) {
  if (recurrence->op == GGML_OP_SSM_CONV) return recurrence->src[0]->src[0];
  return recurrence->src[recurrence->op == GGML_OP_SSM_SCAN ? 0 : 5];
}

int64_t ScanOutputFloats(const ggml_tensor* scan) {
  return ggml_nelements(scan->src[scan->op == GGML_OP_SSM_SCAN ? 1 : 2]);
}

Status CheckUseOfState(const ggml_tensor* node) {
  if (node->op == GGML_OP_SSM_CONV && node->src[1]->ne[0] > kernels::kMaxConvolutionWidth) {
    return Fail(
        NodeError(node, fmt::format("is more than {} tokens wide", kernels::kMaxConvolutionWidth)));
  }
  if (IsRecurrence(node)) {
    if (IsScan(node) ? IsPlainScan(node) : IsPlainConvolution(node)) return {};
    return Fail(NodeError(node, "has operands of an unsupported type or layout"));
  }
  const bool stores_another_result =
      node->op == GGML_OP_CPY && InState(node) && !HoldsState(node->src[0]);
  const bool reads_state = std::ranges::any_of(
      node->src, [](const ggml_tensor* source) { return source != nullptr && HoldsState(source); });
  const bool joins_in_time = JoinsState(node) && node->op_params[0] == 0;
  if (!stores_another_result && (!reads_state || MovesState(node) || joins_in_time)) return {};
  return Fail(NodeError(node,
                        "uses a recurrent state that is not that of a convolution, a Mamba scan "
                        "or a gated delta net"));
}

}  // namespace kvkeep
