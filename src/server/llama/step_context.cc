#include "server/llama/step_context.h"

#include <algorithm>
#include <numeric>

#include "server/llama/runtime.h"

namespace kvkeep {
namespace {

// For text, all but the last of them hold the token's position, and the last holds zero.
constexpr size_t kRopeSections = 4;

}  // namespace

Result<std::unique_ptr<StepContext>> StepContext::Create(llama_model* model,
                                                         const Options& options) {
  std::unique_ptr<StepContext> self(new StepContext());
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = params.n_ubatch = options.tokens;
  self->merges_sequences_ = llama_model_is_recurrent(model) || llama_model_is_hybrid(model);
  params.n_seq_max = self->merges_sequences_ ? 1 : options.sequences;
  // ggml's threads would wait for each other at every node. kvkeep's operations have their own.
  params.n_threads = params.n_threads_batch = 1;
  // One cache for all sequences, or libllama would split a step and so reorder its rows.
  params.kv_unified = true;
  params.swa_full = true;
  // Attention is then a single node, which kvkeep can replace.
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  params.type_k = params.type_v = GGML_TYPE_F16;
  params.offload_kqv = params.op_offload = false;
  params.no_perf = true;
  params.cb_eval = OnNode;
  params.cb_eval_user_data = self.get();
  const Status created = CallLlama(ErrorCode::kUnsupported, [&] {
    self->context_.reset(llama_init_from_model(model, params));
    return self->context_ != nullptr;
  });
  if (!created) return Fail(created.error());

  self->computes_nothing_ = options.computes_nothing;
  self->vocab_size_ = llama_vocab_n_tokens(llama_model_get_vocab(model));
  self->sequence_ids_.resize(options.sequences);
  std::iota(self->sequence_ids_.begin(), self->sequence_ids_.end(), 0);
  self->ones_.assign(options.tokens, 1);
  if (self->merges_sequences_) self->true_positions_.resize(kRopeSections * options.tokens);
  return self;
}

Status StepContext::Decode(std::span<const StepSequence> step, const Observer& observer) {
  tokens_.clear();
  positions_.clear();
  row_sequences_.clear();
  wants_logits_.clear();
  for (size_t index = 0; index < step.size(); ++index) {
    llama_pos position = step[index].first_position;
    for (const Token token : step[index].tokens) {
      tokens_.push_back(token);
      positions_.push_back(position++);
      row_sequences_.push_back(&sequence_ids_[index]);
      wants_logits_.push_back(0);
    }
    if (step[index].wants_logits) std::fill_n(wants_logits_.rbegin(), step[index].logit_rows, 1);
  }
  if (merges_sequences_) MergeSequences();
  const llama_batch batch{.n_tokens = static_cast<int32_t>(tokens_.size()),
                          .token = tokens_.data(),
                          .pos = positions_.data(),
                          .n_seq_id = ones_.data(),
                          .seq_id = row_sequences_.data(),
                          .logits = wants_logits_.data()};
  observer_ = &observer;
  const auto decode = [&] { return llama_decode(context_.get(), batch) == 0; };
  Status status =
      computes_nothing_ ? CallLlama(ErrorCode::kUnsupported, decode) : ComputeWithLlama(decode);
  observer_ = nullptr;
  return status;
}

void StepContext::MergeSequences() {
  auto next = true_positions_.begin();
  for (size_t section = 1; section < kRopeSections; ++section) {
    next = std::ranges::copy(positions_, next).out;
  }
  std::fill_n(next, positions_.size(), 0);
  std::iota(positions_.begin(), positions_.end(), true_positions_.front());
  std::ranges::fill(row_sequences_, sequence_ids_.data());
}

void StepContext::UseTruePositions(ggml_tensor* rope) {
  ggml_tensor*& positions = rope->src[1];
  // Positions that the graph computes stay wrong, and then the checks at load refuse the model.
  if (positions->op != GGML_OP_NONE) return;
  true_positions_tensor_ = *positions;
  true_positions_tensor_.data = true_positions_.data();
  positions = &true_positions_tensor_;
}

std::vector<std::span<const float>> StepContext::Logits() const {
  std::vector<std::span<const float>> logits;
  for (int32_t row = 0; row < std::ssize(wants_logits_); ++row) {
    if (wants_logits_[row] == 0) continue;
    logits.emplace_back(llama_get_logits_ith(context_.get(), row), vocab_size_);
  }
  return logits;
}

int64_t StepContext::reserved_bytes() const {
  return compute_bytes_ + std::ssize(sequence_ids_) * vocab_size_ * int64_t{sizeof(float)};
}

// ggml's scheduler asks before each node whether to pause after it, and calls again when it does.
bool StepContext::OnNode(ggml_tensor* node, bool ask, void* self) {
  auto& context = *static_cast<StepContext*>(self);
  if (!ask) {
    context.observer_->after(node);
    return true;
  }
  if (context.compute_bytes_ == 0 && node->view_src == nullptr) {
    context.compute_bytes_ = static_cast<int64_t>(ggml_backend_buffer_get_size(node->buffer));
  }
  if (context.merges_sequences_ && node->op == GGML_OP_ROPE) context.UseTruePositions(node);
  return context.observer_->before(node);
}

}  // namespace kvkeep
