#include "server/llama/step_context.h"

#include <algorithm>
#include <numeric>

#include "server/llama/runtime.h"
#include "server/llama/tensors.h"

namespace kvkeep {

StepRows::StepRows(std::span<const StepSequence> step) {
  for (const StepSequence& sequence : step) {
    int32_t position = sequence.first_position;
    for (const Token token : sequence.tokens) {
      tokens.push_back(token);
      positions.push_back(position++);
    }
    for (int32_t left = sequence.wants_logits ? sequence.logit_rows : 0; left > 0; --left) {
      outputs.push_back(static_cast<int32_t>(tokens.size()) - left);
    }
  }
}

Result<std::unique_ptr<StepContext>> StepContext::Create(llama_model* model,
                                                         const Options& options) {
  std::unique_ptr<StepContext> self(new StepContext());
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = params.n_ubatch = options.tokens;
  self->merges_sequences_ = llama_model_is_recurrent(model) || llama_model_is_hybrid(model);
  params.n_seq_max = self->merges_sequences_ ? 1 : options.sequences;
  // ggml computes a graph only in the checks at load.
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
  return self;
}

Status StepContext::Decode(std::span<const StepSequence> step, const Observer& observer) {
  StepRows rows(step);
  std::vector<llama_seq_id*> row_sequences;
  for (size_t index = 0; index < step.size(); ++index) {
    row_sequences.insert(row_sequences.end(), step[index].tokens.size(),
                         &sequence_ids_[merges_sequences_ ? 0 : index]);
  }
  if (merges_sequences_) std::iota(rows.positions.begin(), rows.positions.end(), rows.positions[0]);
  std::vector<int32_t> ones(rows.tokens.size(), 1);
  std::vector<int8_t> wants_logits(rows.tokens.size());
  for (const int32_t row : rows.outputs) wants_logits[row] = 1;
  const llama_batch batch{.n_tokens = static_cast<int32_t>(rows.tokens.size()),
                          .token = rows.tokens.data(),
                          .pos = rows.positions.data(),
                          .n_seq_id = ones.data(),
                          .seq_id = row_sequences.data(),
                          .logits = wants_logits.data()};
  step_memory_ = {};
  observer_ = &observer;
  const auto decode = [&] { return llama_decode(context_.get(), batch) == 0; };
  Status status =
      computes_nothing_ ? CallLlama(ErrorCode::kUnsupported, decode) : ComputeWithLlama(decode);
  observer_ = nullptr;
  return status;
}

int64_t StepContext::reserved_bytes() const {
  return std::ssize(step_memory_) +
         std::ssize(sequence_ids_) * vocab_size_ * int64_t{sizeof(float)};
}

// ggml's scheduler asks before each node whether to pause after it, and calls again when it does.
bool StepContext::OnNode(ggml_tensor* node, bool ask, void* self) {
  auto& context = *static_cast<StepContext*>(self);
  if (!ask) {
    context.observer_->after(node);
    return true;
  }
  if (context.step_memory_.empty() && InStepMemory(node)) {
    ggml_backend_buffer_t buffer = Root(node)->buffer;
    context.step_memory_ = {static_cast<const std::byte*>(ggml_backend_buffer_get_base(buffer)),
                            ggml_backend_buffer_get_size(buffer)};
  }
  return context.observer_->before(node);
}

}  // namespace kvkeep
