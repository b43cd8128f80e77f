// The nodes and tensors of libllama's graphs: small questions about them.
#pragma once

#include <fmt/format.h>
#include <ggml-backend.h>
#include <ggml.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "kvkeep/result.h"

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

// Whether `tensor` lies among a step's inputs and results, and so is neither weights nor cache.
inline bool InStepMemory(const ggml_tensor* tensor) {
  const ggml_tensor* root = Root(tensor);
  return root->buffer != nullptr &&
         ggml_backend_buffer_get_usage(root->buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE;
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

// Where a tensor's elements lie, under ggml's names. It stays valid when the graph is gone.
struct TensorView {
  TensorView() = default;
  TensorView(const ggml_tensor* tensor)  // NOLINT(google-explicit-constructor): it is a view.
      : data(tensor->data), ne(std::to_array(tensor->ne)), nb(std::to_array(tensor->nb)) {}

  void* data = nullptr;
  std::array<int64_t, GGML_MAX_DIMS> ne{};  // Sizes, the innermost first.
  std::array<size_t, GGML_MAX_DIMS> nb{};   // Strides in bytes.
};

inline int64_t FloatStride(const TensorView& tensor, int dimension) {
  return static_cast<int64_t>(tensor.nb[dimension] / sizeof(float));
}

// The start of row [i3][i2][i1].
template <typename T>
T* RowAt(const TensorView& tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor.data) + i1 * tensor.nb[1] +
                              i2 * tensor.nb[2] + i3 * tensor.nb[3]);
}

// The error for a graph that kvkeep cannot run: names `node`, then its `problem`.
inline Error NodeError(const ggml_tensor* node, std::string_view problem) {
  return {ErrorCode::kUnsupported,
          fmt::format("its node {} ({}) {}", node->name, ggml_op_desc(node), problem)};
}

}  // namespace kvkeep
