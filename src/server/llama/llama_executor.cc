#include "server/llama/llama_executor.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <list>
#include <utility>

#include "lib/attention/calibration_text.h"
#include "lib/attention/kv_constants.h"
#include "lib/attention/numerics.h"
#include "server/llama/block_rating.h"
#include "server/llama/kv_calibration.h"
#include "server/llama/model_file.h"
#include "server/llama/node_check.h"
#include "server/llama/operations.h"
#include "server/llama/rope.h"
#include "server/llama/scratch_sequence.h"
#include "server/llama/state_nodes.h"
#include "server/llama/step_context.h"
#include "server/llama/step_program.h"
#include "server/llama/tensors.h"
#include "server/matmul/self_test.h"

namespace kvkeep {
namespace {

using Logits = std::vector<std::span<const float>>;

// Calibration takes this much of its text, in steps of this size.
constexpr int32_t kMaxCalibrationTokens = 768;
constexpr int32_t kCalibrationStepTokens = 128;

// Drafts, and requests that come and go, keep changing a step's shape. A program has about 7 KiB
// for each layer.
constexpr size_t kMaxPrograms = 64;

// The model's layout with every layer at 16 bits.
Layout ExactLayout(const PreparedModel& prepared, const ModelInfo& info) {
  return Layout::Create(prepared.graph.layers, info.layout.block_tokens(),
                        prepared.graph.state_bytes)
      .value();
}

class LlamaExecutor final : public Executor {
 public:
  LlamaExecutor(const PreparedModel& prepared, ModelInfo info, RopeFactors rope_factors,
                std::unique_ptr<StepContext> context, int32_t threads)
      : prepared_(prepared),
        info_(std::move(info)),
        rope_factors_(std::move(rope_factors)),
        operations_(info_, prepared.graph, prepared.weights, threads),
        team_(threads),
        context_(std::move(context)) {
    operations_.StoreAs(ExactLayout(prepared, info_), transforms_);
  }

  const ModelInfo& info() const override { return info_; }

  // Until this is called, KV is stored at 16 bits.
  Status AdoptKvConstants(std::string_view constants) override {
    return kernels::KvTransforms::Parse(constants, info_.layout, covered_tokens_)
        .map([&](kernels::KvTransforms transforms) {
          info_.kv_constants = constants;
          StoreWith(std::move(transforms));
        });
  }

  Result<Logits> Execute(std::span<const StepSequence> step) override {
    if (step.empty()) return Logits();
    return Validate(step).and_then([&] { return Run(step); });
  }

  Status SequenceStatus(size_t index) const override { return statuses_.at(index); }

  void ParallelFor(int32_t tasks, const std::function<void(int32_t)>& body) override {
    team_.ForEach(tasks, [&](int64_t task) { body(static_cast<int32_t>(task)); });
  }

  std::vector<float> RateBlocks(std::span<const PageTable> page_tables) override {
    CoverPositions(std::ssize(page_tables.front()) * info_.layout.block_tokens());
    return RateByValues(info_.layout, page_tables, operations_.layers());
  }

  // Call it once for a model, before any step: it needs the original matrices,
  // which it has `weights` pack.
  Status CheckAgainstGgml(WeightStore& weights) {
    const ScratchSequence first = Trial(300);
    const ScratchSequence second = Trial(1000);
    std::vector step = {first.Chunk(0, kTrialTokens)};
    // Where ggml takes a step for one sequence, it can judge only such a step.
    if (!context_->merges_sequences()) step.insert(step.begin(), second.Chunk(0, 1));
    for (StepSequence& sequence : step) {  // So that every row of every node matters.
      sequence.wants_logits = true;
      sequence.logit_rows = static_cast<int32_t>(sequence.tokens.size());
    }
    NodeCheck check(operations_, weights);
    operations_.BeginStep(step);
    return Decode(step, {.before = [&](ggml_tensor* node) { return check.Before(node); },
                         .after = [&](ggml_tensor* node) { check.After(node); }})
        .and_then([&] { return check.Finish(); });
  }

  // The nodes that are left to ggml must treat each token by itself, and a state must carry all
  // that one step leaves to the next.
  Status CheckBatchInvariance() {
    const ScratchSequence first = Trial(300);
    const ScratchSequence second = Trial(1000);
    Result<Logits> logits = Run(std::array{second.Chunk(0, 1), first.Chunk(0, kTrialTokens)});
    if (!logits) return Fail(logits.error());
    const std::vector<float> batched(logits->front().begin(), logits->front().end());
    const std::vector<std::byte> state(first.state().begin(), first.state().end());
    logits = Run(std::array{first.Chunk(0, kTrialTokens - 1)}).and_then([&](const Logits&) {
      return Run(std::array{first.Chunk(kTrialTokens - 1, kTrialTokens)});
    });
    if (!logits) return Fail(logits.error());
    if (!std::ranges::equal(batched, logits->front())) {
      return Fail(ErrorCode::kUnsupported, "its logits depend on how tokens are batched");
    }
    if (std::ranges::equal(state, first.state())) return {};
    return Fail(ErrorCode::kUnsupported, "its recurrent state depends on how tokens are batched");
  }

  // Call it before any step, and take none afterwards.
  Result<std::string> Calibrate(std::vector<Token> tokens) {
    const ScratchSequence sequence(info_.layout, std::move(tokens));
    KvSamples samples(prepared_.graph);
    operations_.SampleInto(samples);
    for (int32_t begin = 0; begin < sequence.size(); begin += kCalibrationStepTokens) {
      samples.BeginStep(begin);
      const int32_t end = std::min(begin + kCalibrationStepTokens, sequence.size());
      const Status ran = Run(std::array{sequence.Chunk(begin, end)}).and_then([&](const Logits&) {
        return SequenceStatus(0);
      });
      if (!ran) return Fail(ran.error().code, "in calibration, " + ran.error().message);
    }
    return samples.Constants();
  }

  int64_t working_bytes() const { return context_->reserved_bytes() + operations_.scratch_bytes(); }

 private:
  void StoreWith(kernels::KvTransforms transforms) {
    transforms_ = std::move(transforms);
    operations_.StoreAs(info_.layout, transforms_);
  }

  // The transforms have entries for each position, and a context may be millions of tokens.
  void CoverPositions(int64_t tokens) {
    if (info_.kv_constants.empty() || tokens <= covered_tokens_) return;
    covered_tokens_ = static_cast<int32_t>(std::min<int64_t>(2 * tokens, info_.max_bounded_len));
    StoreWith(
        kernels::KvTransforms::Parse(info_.kv_constants, info_.layout, covered_tokens_).value());
  }

  // Any tokens will do, if they differ and are in the vocabulary.
  ScratchSequence Trial(Token first) const {
    std::vector<Token> tokens(kTrialTokens);
    for (Token index = 0; index < kTrialTokens; ++index) {
      tokens[index] = (first + 97 * index) % info_.vocab_size;
    }
    return {info_.layout, std::move(tokens)};
  }

  // llama.cpp aborts on some of these, such as a position past a table of learned positions.
  Status Validate(std::span<const StepSequence> step) const {
    int64_t tokens = 0;
    for (const StepSequence& sequence : step) {
      const int64_t end = sequence.first_position + std::ssize(sequence.tokens);
      if (sequence.tokens.empty() || sequence.first_position < 0 || end > info_.max_bounded_len) {
        return Fail(ErrorCode::kInvalidArgument, "a sequence is empty or outside the context");
      }
      const auto is_known = [&](Token token) { return token >= 0 && token < info_.vocab_size; };
      if (!std::ranges::all_of(sequence.tokens, is_known)) {
        return Fail(ErrorCode::kInvalidArgument, "a sequence has an invalid token");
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
      const auto has_pages = [&](const StatePages& pages) {
        return pages.after != nullptr && (pages.before != nullptr) == (sequence.first_position > 0);
      };
      if (sequence.states.size() != info_.layout.state_groups().size() ||
          !std::ranges::all_of(sequence.states, has_pages)) {
        return Fail(ErrorCode::kInvalidArgument, "a sequence's states do not fit its position");
      }
      tokens += std::ssize(sequence.tokens);
    }
    if (tokens > info_.max_step_tokens || std::ssize(step) > info_.max_step_sequences) {
      return Fail(ErrorCode::kInvalidArgument, "the step has too many tokens or sequences");
    }
    return {};
  }

  Result<Logits> Run(std::span<const StepSequence> step) {
    for (const StepSequence& sequence : step) {
      CoverPositions(sequence.first_position + std::ssize(sequence.tokens));
    }
    operations_.BeginStep(step);
    const StepRows rows(step);
    return ProgramFor(step, rows).map([&](const StepProgram* program) {
      Logits logits = program->Run(rows, team_);
      statuses_ = operations_.Overflows(step);
      return logits;
    });
  }

  Result<const StepProgram*> ProgramFor(std::span<const StepSequence> step, const StepRows& rows) {
    const auto found = std::ranges::find_if(
        programs_, [&](const StepProgram& program) { return program.Fits(rows); });
    if (found != programs_.end() && found->reusable()) {
      programs_.splice(programs_.begin(), programs_, found);
      return &programs_.front();
    }
    if (found != programs_.end()) programs_.erase(found);
    if (programs_.size() == kMaxPrograms) programs_.pop_back();
    return Compile(step, rows).map([&](StepProgram program) -> const StepProgram* {
      return &programs_.emplace_front(std::move(program));
    });
  }

  // The nodes are switched off only while libllama passes over them, since it may use them again.
  Result<StepProgram> Compile(std::span<const StepSequence> step, const StepRows& rows) {
    std::vector<ggml_tensor*> switched_off;
    std::vector<const ggml_tensor*> nodes;
    const auto collect = [&](ggml_tensor* node) {
      // libllama has zeroed a cache and a state of its own, which no operation uses.
      if (statuses_.empty() && (IsAppend(node) || InState(node))) ReleasePages(Root(node));
      if (!WillRun(node) || IsView(node)) return false;
      rope_factors_.Visit(node);
      if (!info_.layout.has_state() || !MovesState(node)) nodes.push_back(node);
      node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
      switched_off.push_back(node);
      return false;
    };
    const std::span<const std::byte> before = context_->step_memory();
    const Status built = Decode(step, {.before = collect});
    for (ggml_tensor* node : switched_off) node->flags |= GGML_TENSOR_FLAG_COMPUTE;
    const std::span<const std::byte> after = context_->step_memory();
    if (!built || after.data() != before.data() || after.size() != before.size()) programs_.clear();
    return built.and_then([&] {
      return StepProgram::Compile(nodes, rows, operations_,
                                  {prepared_.graph.cache_nodes, info_.vocab_size});
    });
  }

  Status Decode(std::span<const StepSequence> step, const StepContext::Observer& observer) {
    // libllama's cache and state hold nothing of use, and are only large enough for one step.
    llama_memory_clear(context_->memory(), /*data=*/false);
    return context_->Decode(step, observer);
  }

  const PreparedModel& prepared_;
  ModelInfo info_;
  RopeFactors rope_factors_;
  kernels::KvTransforms transforms_;
  int32_t covered_tokens_ = 0;  // The positions that `transforms_` serves.
  Operations operations_;
  kernels::Team team_;
  std::unique_ptr<StepContext> context_;
  std::list<StepProgram> programs_;  // The most recently used first.
  std::vector<Status> statuses_;     // [sequence of the last step] Empty before the first.
};

// In an executor of its own, so that the constants do not depend on the served limits.
Result<std::string> CalibrateModel(const PreparedModel& prepared, ModelInfo info,
                                   const RopeFactors& factors, int32_t threads) {
  llama_model* model = prepared.model.get();
  Result<std::vector<Token>> tokens =
      Vocabulary(model).Tokenize(kCalibrationText, /*add_special=*/true);
  if (!tokens) return Fail(tokens.error());
  info.layout = ExactLayout(prepared, info);
  info.max_model_len = std::min({static_cast<int32_t>(tokens->size()), kMaxCalibrationTokens,
                                 llama_model_n_ctx_train(model)});
  info.max_bounded_len = info.max_model_len;
  tokens->resize(info.max_model_len);
  auto context = StepContext::Create(model, {.tokens = kCalibrationStepTokens, .sequences = 1});
  if (!context) return Fail(context.error());
  return LlamaExecutor(prepared, std::move(info), factors, std::move(*context), threads)
      .Calibrate(*std::move(tokens));
}

}  // namespace

Result<CheckedExecutor> CreateLlamaExecutor(PreparedModel& prepared, ModelInfo info,
                                            const ExecutorOptions& options,
                                            CalibrationCache& calibrations) {
  llama_model* model = prepared.model.get();
  // By the context that was asked for, and not by what the pool holds, which must change no answer.
  const RopeFactors factors(prepared.rope_factors.For(info.max_bounded_len));

  // The checks below need two sequences and a few tokens, however small the served steps are.
  const int32_t sequences = std::max(options.max_step_sequences, 2);
  auto context = StepContext::Create(
      model, {.tokens = std::max({options.max_step_tokens, sequences, kTrialTokens + 1}),
              .sequences = sequences});
  if (!context) return Fail(Refusal(model, context.error().message));
  auto executor = std::make_unique<LlamaExecutor>(prepared, std::move(info), factors,
                                                  std::move(*context), options.threads);
  if (!prepared.node_check) prepared.node_check = executor->CheckAgainstGgml(prepared.weights);
  const Status checked =
      prepared.node_check->and_then([&] { return executor->CheckBatchInvariance(); });
  if (!checked) return Fail(Refusal(model, checked.error().message));
  const bool quantised = executor->info().layout.quantised();
  if (quantised) {
    const auto calibrate = [&]() -> Result<std::string> {
      // Constants made with this arithmetic must not be stored under another's fingerprint.
      if (!options.numerics_id.empty()) return Fail(ErrorCode::kUnavailable, "no KV constants");
      return CalibrateModel(prepared, executor->info(), factors, options.threads);
    };
    const Status calibrated =
        calibrations.Get(executor->info(), calibrate).and_then([&](const std::string& constants) {
          return executor->AdoptKvConstants(constants);
        });
    if (!calibrated) return Fail(Refusal(model, calibrated.error().message));
  }
  if (!kernels::BatchesAgreeWithSingleTokens(quantised, prepared.weights.has_low_bit_weights())) {
    return Fail(
        ErrorCode::kInternal,
        fmt::format("kvkeep's kernels fail their self-test on {}; try another instruction set",
                    kernels::TargetName()));
  }
  const int64_t working_bytes = executor->working_bytes();
  return CheckedExecutor{std::move(executor), working_bytes};
}

}  // namespace kvkeep
