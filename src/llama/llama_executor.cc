#include "llama/llama_executor.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "kernels/buffer.h"
#include "kernels/numerics.h"
#include "kernels/self_test.h"
#include "llama/claims.h"
#include "llama/model_file.h"
#include "llama/model_info.h"
#include "llama/node_check.h"
#include "llama/operations.h"
#include "llama/rope_factors.h"
#include "llama/step_context.h"

namespace kvkeep {
namespace {

using Logits = std::vector<std::span<const float>>;

// The checks at load run a sequence of this length beside a sequence of one token.
constexpr int32_t kTrialTokens = 4;

// A short sequence with a block of its own in each layer group.
class TrialSequence {
 public:
  TrialSequence(const ModelInfo& info, Token first) {
    for (Token index = 0; index < kTrialTokens; ++index) {
      tokens_[index] = (first + 97 * index) % info.vocab_size;
    }
    for (const LayerGroup& group : info.layout.groups()) {
      pages_.push_back(blocks_.emplace_back(group.first_block_bytes).bytes().data());
    }
    for (std::byte* const& page : pages_) tables_.emplace_back(&page, 1);
  }

  StepSequence Chunk(int32_t begin, int32_t end) const {
    return {.tokens = std::span(tokens_).subspan(begin, end - begin),
            .first_position = begin,
            .page_tables = tables_,
            .wants_logits = end == kTrialTokens};
  }

 private:
  std::array<Token, kTrialTokens> tokens_{};
  std::vector<kernels::Buffer> blocks_;
  std::vector<std::byte*> pages_;
  std::vector<PageTable> tables_;
};

class LlamaExecutor final : public Executor {
 public:
  LlamaExecutor(const PreparedModel& prepared, ModelInfo info, RopeFactors rope_factors,
                std::unique_ptr<StepContext> context, int32_t threads)
      : prepared_(prepared),
        info_(std::move(info)),
        rope_factors_(std::move(rope_factors)),
        operations_(info_, prepared.survey, prepared.weights, threads),
        claims_(operations_, prepared.survey.cache_nodes),
        context_(std::move(context)) {}

  const ModelInfo& info() const override { return info_; }

  Result<Logits> Execute(std::span<const StepSequence> step) override {
    if (step.empty()) return Logits();
    return Validate(step).and_then([&] { return Run(step); });
  }

  // Call it once, before any step: it needs a graph whose nodes are not claimed yet.
  Status CheckAgainstGgml() {
    const TrialSequence first(info_, 300);
    const TrialSequence second(info_, 1000);
    const std::array step = {second.Chunk(0, 1), first.Chunk(0, kTrialTokens)};
    NodeCheck check(operations_, prepared_.weights);
    return Decode(step, {.before = [&](ggml_tensor* node) { return check.Before(node); },
                         .after = [&](ggml_tensor* node) { check.After(node); }})
        .and_then([&] { return check.Finish(); });
  }

  // The nodes that are left to ggml must treat each token by itself.
  Status CheckBatchInvariance() {
    const TrialSequence first(info_, 300);
    const TrialSequence second(info_, 1000);
    Result<Logits> logits = Run(std::array{second.Chunk(0, 1), first.Chunk(0, kTrialTokens)});
    if (!logits) return Fail(logits.error());
    const std::vector<float> batched(logits->front().begin(), logits->front().end());
    logits = Run(std::array{first.Chunk(0, kTrialTokens - 1)}).and_then([&](const Logits&) {
      return Run(std::array{first.Chunk(kTrialTokens - 1, kTrialTokens)});
    });
    if (!logits) return Fail(logits.error());
    if (std::ranges::equal(batched, logits->front())) return {};
    return Fail(ErrorCode::kUnsupported, "its logits depend on how tokens are batched");
  }

  int64_t working_bytes() const { return context_->reserved_bytes() + operations_.scratch_bytes(); }

 private:
  // llama.cpp aborts on some of these, such as a position past a table of learned positions.
  Status Validate(std::span<const StepSequence> step) const {
    int64_t tokens = 0;
    for (const StepSequence& sequence : step) {
      const int64_t end = sequence.first_position + std::ssize(sequence.tokens);
      if (sequence.tokens.empty() || sequence.first_position < 0 || end > info_.max_model_len) {
        return Fail(ErrorCode::kInvalidArgument, "a sequence is empty or outside the context");
      }
      if (sequence.logit_rows < 1 || sequence.logit_rows > std::ssize(sequence.tokens)) {
        return Fail(ErrorCode::kInvalidArgument, "a sequence wants logits of tokens that it lacks");
      }
      const auto covers = [&](PageTable table) {
        return std::ssize(table) >= info_.layout.BlocksFor(static_cast<int32_t>(end));
      };
      if (sequence.page_tables.size() != info_.layout.groups().size() ||
          !std::ranges::all_of(sequence.page_tables, covers)) {
        return Fail(ErrorCode::kInvalidArgument, "a sequence's page tables do not cover it");
      }
      tokens += std::ssize(sequence.tokens);
    }
    if (tokens > info_.max_step_tokens || std::ssize(step) > info_.max_step_sequences) {
      return Fail(ErrorCode::kInvalidArgument, "the step has too many tokens or sequences");
    }
    return {};
  }

  Result<Logits> Run(std::span<const StepSequence> step) {
    claims_.BeginStep();
    const auto claim = [this](ggml_tensor* node) {
      rope_factors_.Visit(node);
      claims_.Visit(node);
      return false;  // The graph runs in one piece.
    };
    return Decode(step, {.before = claim}).and_then([&] { return claims_.EndStep(); }).map([&] {
      return context_->Logits();
    });
  }

  Status Decode(std::span<const StepSequence> step, const StepContext::Observer& observer) {
    llama_memory_clear(context_->memory(), /*data=*/false);
    operations_.BeginStep(step);
    return context_->Decode(step, observer);
  }

  const PreparedModel& prepared_;
  ModelInfo info_;
  RopeFactors rope_factors_;
  Operations operations_;
  Claims claims_;
  std::unique_ptr<StepContext> context_;
};

}  // namespace

Result<CheckedExecutor> CreateLlamaExecutor(const PreparedModel& prepared,
                                            const ExecutorOptions& options) {
  llama_model* model = prepared.model.get();
  if (llama_model_n_ctx_train(model) < kTrialTokens) {
    return Fail(Refusal(model, "its context is too short"));
  }
  Result<ModelInfo> info = DescribeModel(prepared, options);
  if (!info) return Fail(info.error());
  Result<RopeFactors> factors = RopeFactors::Read(model, prepared.files, info->max_model_len);
  if (!factors) return Fail(factors.error());
  info->identity = ModelIdentity(prepared, factors->values());

  const int32_t sequences = std::max(options.max_step_sequences, 2);
  auto context = StepContext::Create(
      model, {.tokens = std::max({options.max_step_tokens, sequences, kTrialTokens + 1}),
              .sequences = sequences,
              .threads = options.threads});
  if (!context) return Fail(Refusal(model, context.error().message));
  auto executor = std::make_unique<LlamaExecutor>(prepared, std::move(*info), std::move(*factors),
                                                  std::move(*context), options.threads);
  const Status checked =
      executor->CheckAgainstGgml().and_then([&] { return executor->CheckBatchInvariance(); });
  if (!checked) return Fail(Refusal(model, checked.error().message));
  if (!kernels::BatchesAgreeWithSingleTokens()) {
    return Fail(
        ErrorCode::kInternal,
        fmt::format("kvkeep's kernels fail their self-test on {}; try another instruction set",
                    kernels::TargetName()));
  }
  const int64_t working_bytes = executor->working_bytes();
  return CheckedExecutor{std::move(executor), working_bytes};
}

}  // namespace kvkeep
