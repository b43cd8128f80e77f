// The engine's Decoder for a sampled reply. It reports a part for each token, and then one with the
// outcome. It borrows the vocabulary and the idle thread.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "server/chat/reply_builder.h"
#include "server/chat/reply_constraint.h"

namespace kvkeep {

class ReplyDecoder final : public Decoder {
 public:
  ReplyDecoder(const Vocabulary& vocabulary, const ReplyOptions& options,
               std::span<const Token> prompt, size_t choice, ReplySink sink,
               IdleThread& idle_thread);

  void Admitted() override;
  void Prefilled(int32_t cached_tokens) override { cached_tokens_ = cached_tokens; }
  Choice Next(std::span<const float> logits) override { return *NextBy(logits, Instant::max()); }
  std::optional<Choice> NextBy(std::span<const float> logits, Instant until) override;
  // A slow grammar's choice sleeps, and a compute thread that sleeps seems to have lost its core.
  bool is_concurrent() const override { return !constraint_ || !constraint_->is_slow(); }
  ReplyEnding ending() const override {
    return builder_.ends_in_call() ? ReplyEnding::kToolCall : ReplyEnding::kUnknown;
  }
  void Finish(const Outcome& outcome) override;

 private:
  std::optional<Token> ForcedToken();
  Choice Take(std::span<const float> logits, Token token);
  void Report(ReplyPart part) const;

  const std::shared_ptr<const ReplySyntax> syntax_;
  Sampler sampler_;
  ReplyBuilder builder_;
  std::optional<ReplyConstraint> constraint_;
  const size_t choice_;
  const ReplySink sink_;
  int32_t cached_tokens_ = 0;
  int32_t tokens_ = 0;
  size_t forced_tokens_ = 0;  // Of the syntax's `reasoning_end`.
};

}  // namespace kvkeep
