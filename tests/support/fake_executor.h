// An executor with no model. The KV of a position is a hash of the tokens that lead to it, and the
// logits are a hash of all visible KV as read back from the pages, so any wrong reuse changes them.
// KV also covers which blocks were hidden when it was computed. If the layout has recurrent state,
// each step checks that (fake_state.h), and the logits depend on it too.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/context_bound.h"
#include "kvkeep/executor.h"

namespace kvkeep {

// One layer for each span, of `bytes_per_token` (a multiple of 8).
Layout FakeLayout(const std::vector<AttentionSpan>& spans = {{}}, int32_t block_tokens = 16,
                  int32_t bytes_per_token = 8);

// The same, but a sequence's first block is larger than the others.
Layout QuantisedFakeLayout(const std::vector<AttentionSpan>& spans = {{}},
                           int32_t block_tokens = 16);

// The layers of `attention`, and a recurrent one for each of `state_bytes` (16 or more). By default
// a state takes as much of the pool as four blocks do.
Layout HybridFakeLayout(const std::vector<int64_t>& state_bytes = {8000, 8000},
                        const Layout& attention = FakeLayout(),
                        int64_t max_state_block_bytes = kMaxStateBlockBytes);

// The same with no attention layer.
Layout RecurrentFakeLayout(const std::vector<int64_t>& state_bytes = {8000, 8000},
                           int32_t block_tokens = 16,
                           int64_t max_state_block_bytes = kMaxStateBlockBytes);

class FakeExecutor final : public Executor {
 public:
  static constexpr int32_t kVocabSize = 1000;

  // What a step did for one sequence.
  struct Work {
    int32_t first_position;
    int32_t tokens;

    bool operator==(const Work&) const = default;
  };

  explicit FakeExecutor(Layout layout = FakeLayout(), std::string identity = "fake");

  const ModelInfo& info() const override { return info_; }
  ModelInfo& mutable_info() { return info_; }

  Result<std::vector<std::span<const float>>> Execute(std::span<const StepSequence> step) override;

  Status SequenceStatus(size_t index) const override { return statuses_.at(index); }

  // KV then depends on them. It refuses the constants "unusable".
  Status AdoptKvConstants(std::string_view constants) override;

  // A hash of each block's last KV, in the first layer that has the block.
  std::vector<float> RateBlocks(std::span<const PageTable> page_tables) override;

  // The greedy continuation of `prompt`, worked out with no pages.
  std::vector<Token> Expected(std::vector<Token> prompt, int32_t count,
                              const ContextBound& bound = {}) const;

  const std::vector<Work>& last_step() const { return last_step_; }
  // Each of these faults also spoils the recurrent state that the step wrote.
  void FailNextStep() { fail_next_step_ = true; }
  // A sequence that computes this token overflows.
  void set_overflowing_token(Token token) { overflowing_token_ = token; }
  // The logits that follow this token have a NaN at `index`.
  void set_nan_logit(Token token, Token index) { nan_logit_ = {token, index}; }

 private:
  uint64_t NextKv(uint64_t previous, Token token, int32_t position) const;
  void Write(const StepSequence& sequence) const;
  // Returns the hash that the state stands for after each token, or zeros if the layout has none.
  std::vector<uint64_t> AdvanceState(const StepSequence& sequence) const;
  uint64_t ReadVisible(const StepSequence& sequence, int32_t last) const;

  ModelInfo info_;
  uint64_t seed_ = 0;  // From the identity and constants: two models never agree.
  std::vector<std::vector<float>> logits_;
  std::vector<Work> last_step_;
  bool fail_next_step_ = false;
  Token overflowing_token_ = -1;
  std::pair<Token, Token> nan_logit_ = {-1, 0};
  std::vector<Status> statuses_;
};

}  // namespace kvkeep
