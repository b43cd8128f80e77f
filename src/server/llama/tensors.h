// The nodes and tensors of libllama's graphs: small questions about them, and what replaces one.
#pragma once

#include <fmt/format.h>
#include <ggml-backend.h>
#include <ggml.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

#include "kvkeep/result.h"
#include "lib/team/team.h"

namespace kvkeep {

// The tensor that owns the memory of `tensor`.
inline const ggml_tensor* Root(const ggml_tensor* tensor) {
  return tensor->view_src != nullptr ? tensor->view_src : tensor;
}

// Whether `tensor` is, or is a view of, libllama's own recurrent state: floats that are neither
// weights nor a part of one step. Some architectures rename those tensors.
inline bool InState(const ggml_tensor* tensor) {
  const ggml_tensor* root = Root(tensor);
  return root->op == GGML_OP_NONE && root->type == GGML_TYPE_F32 && root->buffer != nullptr &&
         ggml_backend_buffer_get_usage(root->buffer) == GGML_BACKEND_BUFFER_USAGE_ANY;
}

// The same for its KV cache: "cache_k_l3", "cache_v_l3".
inline bool InCache(const ggml_tensor* tensor) {
  return std::string_view(Root(tensor)->name).starts_with("cache_") && !InState(tensor);
}

inline bool IsView(const ggml_tensor* node) {
  return node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE ||
         node->op == GGML_OP_TRANSPOSE;
}

inline bool IsAppend(const ggml_tensor* node) {
  return node->op == GGML_OP_SET_ROWS && InCache(node);
}

inline bool AppendsKeys(const ggml_tensor* append) {
  return std::string_view(Root(append)->name).starts_with("cache_k");
}

inline bool IsProduct(const ggml_tensor* node) {
  return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}

// A graph also holds branches that are switched off, and nodes for zero rows of logits.
inline bool WillRun(const ggml_tensor* node) {
  return (node->flags & GGML_TENSOR_FLAG_COMPUTE) != 0 && !ggml_is_empty(node);
}

inline bool HasFloatRows(const ggml_tensor* tensor) {
  return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float);
}

inline int64_t FloatStride(const ggml_tensor* tensor, int dimension) {
  return static_cast<int64_t>(tensor->nb[dimension] / sizeof(float));
}

// The start of row [i3][i2][i1].
template <typename T>
T* RowAt(const ggml_tensor* tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor->data) + i1 * tensor->nb[1] +
                              i2 * tensor->nb[2] + i3 * tensor->nb[3]);
}

// The error for a graph that kvkeep cannot run: names `node`, then its `problem`.
inline Error NodeError(const ggml_tensor* node, std::string_view problem) {
  return {ErrorCode::kUnsupported,
          fmt::format("its node {} ({}) {}", node->name, ggml_op_desc(node), problem)};
}

// Less than this of a node that passes once over its floats is not worth a task of its own.
inline constexpr int64_t kTaskFloats = 4096;

// kvkeep's replacement for one node of a graph.
//
// It reads the node's inputs, and writes what the node would to `output`, which has the node's
// strides. It does not throw.
using Operation = std::function<void(float* output, kernels::Team& team)>;

}  // namespace kvkeep
