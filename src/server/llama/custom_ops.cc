#include "server/llama/custom_ops.h"

#include <fmt/format.h>
#include <ggml-cpp.h>

#include <algorithm>
#include <utility>

#include "server/llama/ggml_slices.h"
#include "server/llama/state_nodes.h"
#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

// The layout of a custom op's parameters is private to ggml, so ggml fills them in.
ggml_tensor MakeCustomOp(ggml_custom_op_t function, void* user_data) {
  const ggml_context_ptr context(ggml_init({.mem_size = ggml_tensor_overhead(), .no_alloc = true}));
  return *ggml_custom_4d(context.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, function,
                         /*n_tasks=*/1, user_data);
}

}  // namespace

CustomOps::CustomOps(Operations& operations, kernels::Team& team, int32_t cache_nodes)
    : operations_(operations),
      team_(team),
      cache_nodes_(cache_nodes),
      custom_op_(MakeCustomOp(Run, this)) {}

void CustomOps::BeginStep() {
  replaced_ = ran_ = 0;
  after_op_ = false;
  cache_nodes_ran_ = 0;
  status_ = {};
}

void CustomOps::Visit(ggml_tensor* node) {
  // A node of a graph that is run again, which was replaced in an earlier step.
  if (node->op == custom_op_.op && replaced_ < ops_.size() && node->extra == &ops_[replaced_]) {
    ++replaced_;
    return;
  }
  Result<Operation> operation = operations_.For(node);
  if (operation && !*operation && team_.threads() > 1) operation = InSlices(node);
  if (!operation) status_ = Fail(operation.error());
  if (!operation || !*operation) {
    if (WillRun(node) && !IsView(node)) after_op_ = false;
    return;
  }

  if (replaced_ == ops_.size()) ops_.emplace_back();
  Op& op = ops_[replaced_];
  op = {.operation = std::move(*operation),
        .output = static_cast<float*>(node->data),
        .index = replaced_++,
        .follows = std::exchange(after_op_, true),
        .uses_cache = IsAppend(node) || node->op == GGML_OP_FLASH_ATTN_EXT || IsRecurrence(node)};
  if (op.follows) node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
  node->op = custom_op_.op;
  std::ranges::copy(custom_op_.op_params, node->op_params);
  node->extra = &op;
}

Status CustomOps::EndStep() const {
  if (!status_ || (ran_ == replaced_ && cache_nodes_ran_ == cache_nodes_)) return status_;
  return Fail(ErrorCode::kInternal,
              fmt::format("llama.cpp ran {} of the {} nodes that kvkeep claimed, and {} of the {} "
                          "that use the cache",
                          ran_, replaced_, cache_nodes_ran_, cache_nodes_));
}

void CustomOps::Run(ggml_tensor* node, int /*thread*/, int /*threads*/, void* self) {
  auto& all = *static_cast<CustomOps*>(self);
  size_t next = static_cast<const Op*>(node->extra)->index;
  do {
    const Op& op = all.ops_[next++];
    op.operation(op.output, all.team_);
    ++all.ran_;
    all.cache_nodes_ran_ += op.uses_cache ? 1 : 0;
  } while (next < all.replaced_ && all.ops_[next].follows);
}

}  // namespace kvkeep
