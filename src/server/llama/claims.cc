#include "server/llama/claims.h"

#include <fmt/format.h>
#include <ggml-cpp.h>

#include <algorithm>
#include <utility>

#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

// The layout of a custom op's parameters is private to ggml, so ggml fills them in.
ggml_tensor MakeCustomOp(ggml_custom_op_t function, void* user_data) {
  const ggml_context_ptr context(ggml_init({.mem_size = ggml_tensor_overhead(), .no_alloc = true}));
  return *ggml_custom_4d(context.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, function,
                         GGML_N_TASKS_MAX, user_data);
}

}  // namespace

Claims::Claims(Operations& operations, int32_t cache_nodes)
    : operations_(operations), cache_nodes_(cache_nodes), custom_op_(MakeCustomOp(Run, this)) {}

void Claims::BeginStep() {
  claimed_ = ran_ = 0;
  after_claim_ = false;
  cache_nodes_ran_ = 0;
  status_ = {};
}

void Claims::Visit(ggml_tensor* node) {
  if (node->op == custom_op_.op && claimed_ < claims_.size() && node->extra == &claims_[claimed_]) {
    ++claimed_;
    return;
  }
  Result<Operation> operation = operations_.For(node);
  if (!operation) status_ = Fail(operation.error());
  if (!operation || !*operation) {
    if (WillRun(node) && !IsView(node)) after_claim_ = false;
    return;
  }

  if (claimed_ == claims_.size()) claims_.emplace_back();
  Claim& claim = claims_[claimed_];
  claim = {.operation = std::move(*operation),
           .output = static_cast<float*>(node->data),
           .index = claimed_++,
           .follows = std::exchange(after_claim_, true),
           .uses_cache = IsAppend(node) || node->op == GGML_OP_FLASH_ATTN_EXT};
  if (claim.follows) node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
  node->op = custom_op_.op;
  std::ranges::copy(custom_op_.op_params, node->op_params);
  node->extra = &claim;
}

Status Claims::EndStep() const {
  if (!status_ || (ran_ == claimed_ && cache_nodes_ran_ == cache_nodes_)) return status_;
  return Fail(ErrorCode::kInternal,
              fmt::format("llama.cpp ran {} of the {} nodes that kvkeep claimed, and {} of the {} "
                          "that use the cache",
                          ran_, claimed_, cache_nodes_ran_, cache_nodes_));
}

void Claims::Run(ggml_tensor* node, int index, int count, void* self) {
  auto& claims = *static_cast<Claims*>(self);
  const kernels::Worker worker(claims.team_, index, count);
  const size_t first = static_cast<const Claim*>(node->extra)->index;
  size_t next = first;
  int32_t cache_nodes = 0;
  do {
    const Claim& claim = claims.claims_[next++];
    claim.operation(claim.output, worker);
    cache_nodes += claim.uses_cache ? 1 : 0;
  } while (next < claims.claimed_ && claims.claims_[next].follows);
  if (index != 0) return;
  claims.ran_ += next - first;
  claims.cache_nodes_ran_ += cache_nodes;
}

}  // namespace kvkeep
