#include "server/chat/reply_decoder.h"

#include <chrono>
#include <utility>

namespace kvkeep {
namespace {

constexpr size_t kChoicesBegunAtOnce = 8;

}  // namespace

ReplyDecoder::ReplyDecoder(const Vocabulary& vocabulary, const ReplyOptions& options,
                           std::span<const Token> prompt, size_t choice, ReplySink sink,
                           IdleThread& idle_thread)
    : syntax_(options.syntax),
      sampler_(options.sampling, prompt),
      builder_(vocabulary, options),
      choice_(choice),
      sink_(std::move(sink)) {
  if (options.grammar) constraint_.emplace(vocabulary, syntax_, *options.grammar, idle_thread);
}

// A prompt is admitted once, however many choices it has.
void ReplyDecoder::Admitted() {
  if (choice_ == 0) sink_.admitted();
}

std::optional<Decoder::Choice> ReplyDecoder::NextBy(std::span<const float> logits, Instant until) {
  if (const std::optional<Token> forced = ForcedToken()) return Take(logits, *forced);
  if (!constraint_ || constraint_->awaits_trigger()) {
    // One step gives the first logits of all of a prompt's choices, which may be very many.
    const bool waits = choice_ >= kChoicesBegunAtOnce && tokens_ == 0;
    if (waits && std::chrono::steady_clock::now() >= until) return std::nullopt;
  }
  if (!constraint_) return Take(logits, sampler_.Choose(sampler_.Scores(logits)));
  if (!constraint_->Choose(sampler_, logits, until)) return std::nullopt;
  if (const std::optional<Token> token = constraint_->chosen()) return Take(logits, *token);
  // No token of the vocabulary can go on with the reply.
  builder_.CutShort();
  return Choice{.stop = true};
}

void ReplyDecoder::Finish(const Outcome& outcome) {
  if (!constraint_ || constraint_->status()) return Report(builder_.Finish(outcome));
  Report({.outcome = Outcome{.reason = FinishReason::kFailed,
                             .error = constraint_->status().error().message}});
}

// Once the tokens that end the reasoning have begun, all of them follow.
std::optional<Token> ReplyDecoder::ForcedToken() {
  if (forced_tokens_ == syntax_->reasoning_end.size()) return std::nullopt;
  if (forced_tokens_ == 0 && (tokens_ < syntax_->reasoning_budget || !builder_.CanEndReasoning())) {
    return std::nullopt;
  }
  return syntax_->reasoning_end[forced_tokens_++];
}

Decoder::Choice ReplyDecoder::Take(std::span<const float> logits, Token token) {
  ++tokens_;
  if (constraint_) constraint_->Accept(token);
  Report(builder_.Add(sampler_.Take(logits, token)));
  if (!builder_.ended()) return {.token = token};
  builder_.Close();
  return {.token = token, .stop = true};
}

void ReplyDecoder::Report(ReplyPart part) const {
  part.cached_tokens = cached_tokens_;
  sink_.receive(choice_, std::move(part));
}

}  // namespace kvkeep
