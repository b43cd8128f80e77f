// The engine's Decoder for a sampled reply. It reports a part for each token, and then one with the
// outcome. It borrows the vocabulary.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include "chat/reply_builder.h"
#include "chat/reply_constraint.h"

namespace kvkeep {

class ReplyDecoder final : public Decoder {
 public:
  ReplyDecoder(const Vocabulary& vocabulary, const ReplyOptions& options,
               std::span<const Token> prompt, size_t choice, ReplySink sink)
      : sampler_(options.sampling, prompt),
        builder_(vocabulary, options),
        choice_(choice),
        sink_(std::move(sink)) {
    if (!options.grammar.empty()) constraint_.emplace(vocabulary, *options.syntax, options.grammar);
  }

  void Admitted() override {
    if (choice_ == 0) sink_.admitted();
  }

  void Prefilled(int32_t cached_tokens) override { cached_tokens_ = cached_tokens; }

  Choice Next(std::span<const float> logits) override {
    std::optional<Sample> sample =
        constraint_ ? constraint_->Next(sampler_, logits) : sampler_.Next(logits);
    if (!sample) {
      builder_.CutShort();
      return {.stop = true};
    }
    const Token token = sample->chosen.token;
    Report(builder_.Add(std::move(*sample)));
    return {.token = token, .stop = builder_.ended()};
  }

  void Finish(const Outcome& outcome) override { Report(builder_.Finish(outcome)); }

 private:
  void Report(ReplyPart part) const {
    part.cached_tokens = cached_tokens_;
    sink_.receive(choice_, std::move(part));
  }

  Sampler sampler_;
  ReplyBuilder builder_;
  std::optional<ReplyConstraint> constraint_;  // It borrows the syntax, which the builder keeps.
  const size_t choice_;
  const ReplySink sink_;
  int32_t cached_tokens_ = 0;
};

}  // namespace kvkeep
