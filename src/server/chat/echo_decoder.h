// A Decoder that reports the prompt, and then leaves the reply to another. It reports in short
// parts, between steps, so that a long echo is not another request's token gap.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "lib/base/instant.h"
#include "server/chat/reply_builder.h"
#include "server/chat/scored_prompt.h"

namespace kvkeep {

// What every reply to one prompt begins with.
struct Echo {
  std::string text;                      // Valid UTF-8.
  std::shared_ptr<ScoredPrompt> scores;  // Null unless one of the next two needs them.
  std::optional<int32_t> top_logprobs;   // The prompt's tokens come with the text, as a reply's do.
  bool scores_apart = false;             // The last part has `prompt_scores`.
};

// For the reply that follows the echo, whose offsets count from the start of that.
ReplySink SinkAfter(const Echo& echo, ReplySink sink);

class EchoDecoder final : public Decoder {
 public:
  // It borrows the vocabulary. `reply` reports to `rest`, which is SinkAfter `sink`. If it is null,
  // nothing is generated.
  EchoDecoder(const Vocabulary& vocabulary, std::shared_ptr<const Echo> echo, size_t choice,
              ReplySink sink, std::unique_ptr<Decoder> reply, ReplySink rest);

  void Admitted() override;
  void Prefilled(int32_t cached_tokens) override;
  Choice Next(std::span<const float> logits) override { return *NextBy(logits, Instant::max()); }
  std::optional<Choice> NextBy(std::span<const float> logits, Instant until) override;
  bool is_concurrent() const override { return !reply_ || reply_->is_concurrent(); }
  void Finish(const Outcome& outcome) override;

 private:
  size_t num_tokens() const { return echo_->top_logprobs ? echo_->scores->tokens().size() : 0; }
  ReplyPart NextPart();
  std::string TakeText(size_t bytes);
  size_t BytesOf(Token token) const;

  const Vocabulary& vocabulary_;
  const std::shared_ptr<const Echo> echo_;
  const size_t choice_;
  const ReplySink sink_;
  const std::unique_ptr<Decoder> reply_;
  const ReplySink rest_;
  std::string_view unreported_;  // Of the echo's text.
  size_t reported_tokens_ = 0;
  Utf8Decoder text_;
};

}  // namespace kvkeep
