#include "server/chat/echo_decoder.h"

#include <chrono>
#include <string_view>
#include <utility>

namespace kvkeep {
namespace {

// Of one part, whose event then takes about as long to make as a short step.
constexpr int32_t kEchoedLogprobsAtOnce = 256;
constexpr size_t kEchoedBytesAtOnce = 16 << 10;

}  // namespace

ReplySink SinkAfter(const Echo& echo, ReplySink sink) {
  sink.receive = [receive = std::move(sink.receive), offset = CountCharacters(echo.text),
                  scores = echo.scores_apart ? echo.scores : nullptr](size_t choice,
                                                                      ReplyPart part) {
    for (ScoredToken& token : part.tokens) token.text_offset += offset;
    if (part.outcome) part.prompt_scores = scores;
    receive(choice, std::move(part));
  };
  return sink;
}

EchoDecoder::EchoDecoder(const Vocabulary& vocabulary, std::shared_ptr<const Echo> echo,
                         size_t choice, ReplySink sink, std::unique_ptr<Decoder> reply,
                         ReplySink rest)
    : vocabulary_(vocabulary),
      echo_(std::move(echo)),
      choice_(choice),
      sink_(std::move(sink)),
      reply_(std::move(reply)),
      rest_(std::move(rest)),
      unreported_(echo_->text) {}

void EchoDecoder::Admitted() {
  if (reply_) return reply_->Admitted();
  if (choice_ == 0) sink_.admitted();
}

void EchoDecoder::Prefilled(int32_t cached_tokens) {
  if (reply_) reply_->Prefilled(cached_tokens);
}

std::optional<Decoder::Choice> EchoDecoder::NextBy(std::span<const float> logits, Instant until) {
  while (reported_tokens_ < num_tokens() || !unreported_.empty()) {
    if (std::chrono::steady_clock::now() >= until) return std::nullopt;
    sink_.receive(choice_, NextPart());
  }
  return reply_ ? reply_->NextBy(logits, until) : Choice{.stop = true};
}

// The engine takes a token even of a request that wants none.
void EchoDecoder::Finish(const Outcome& outcome) {
  if (reply_) return reply_->Finish(outcome);
  ReplyPart last{.outcome = outcome};
  last.outcome->completion_tokens = 0;
  if (outcome.reason == FinishReason::kStop) last.outcome->reason = FinishReason::kLength;
  rest_.receive(choice_, std::move(last));
}

ReplyPart EchoDecoder::NextPart() {
  ReplyPart part{.only_echoes = true};
  std::string text = reported_tokens_ == num_tokens() ? TakeText(kEchoedBytesAtOnce) : "";
  const int32_t alternatives = echo_->top_logprobs.value_or(0);
  while (reported_tokens_ < num_tokens() &&
         std::ssize(part.tokens) < kEchoedLogprobsAtOnce / (1 + alternatives)) {
    part.tokens.push_back(
        {echo_->scores->At(reported_tokens_++, alternatives), text_.characters()});
    text += TakeText(BytesOf(part.tokens.back().sample.chosen.token));
  }
  AppendSpan(part.spans, ReplySpan::Kind::kText, text);
  return part;
}

// Whole characters only.
std::string EchoDecoder::TakeText(size_t bytes) {
  const std::string_view taken = unreported_.substr(0, bytes);
  unreported_.remove_prefix(taken.size());
  return text_.Append(taken);
}

// How much of the text is the next token's. A tokenizer adds BOS, and spaces before words.
size_t EchoDecoder::BytesOf(Token token) const {
  const std::string piece = vocabulary_.Piece(token);
  if (unreported_.starts_with(piece)) return piece.size();
  if (vocabulary_.IsControl(token)) return 0;
  return piece.size() - (piece.starts_with(' ') ? 1 : 0);
}

}  // namespace kvkeep
