#include "server/chat/reply_builder.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace kvkeep {

void ReplyPart::Append(ReplyPart next) {
  for (const ReplySpan& span : next.spans) AppendSpan(spans, span.kind, span.text);
  std::ranges::move(next.tokens, std::back_inserter(tokens));
  outcome = std::move(next.outcome);
  stop_string = std::move(next.stop_string);
  ends_in_call = next.ends_in_call;
  prompt_scores = std::move(next.prompt_scores);
  cached_tokens = std::max(cached_tokens, next.cached_tokens);
  reasoning_tokens += next.reasoning_tokens;
}

std::string ReplyPart::Joined(ReplySpan::Kind kind) const {
  std::string text;
  for (const ReplySpan& span : spans) {
    if (span.kind == kind) text += span.text;
  }
  return text;
}

ReplyBuilder::ReplyBuilder(const Vocabulary& vocabulary, const ReplyOptions& options)
    : vocabulary_(vocabulary),
      stop_tokens_(options.stop_tokens),
      ignore_eos_(options.ignore_eos),
      skip_special_tokens_(options.skip_special_tokens),
      wants_logprobs_(options.sampling.top_logprobs.has_value()),
      syntax_(options.syntax),
      parser_(*syntax_, options.stop_strings),
      tokens_before_stops_(options.sampling.min_tokens) {}

ReplyPart ReplyBuilder::Add(Sample sample) {
  const Token token = sample.chosen.token;
  // A piece keeps SentencePiece's leading space, the first one too: the reply continues the prompt.
  const std::string piece = vocabulary_.Piece(token);
  saw_end_token_ = (!ignore_eos_ && vocabulary_.EndsGeneration(token)) ||
                   std::ranges::count(stop_tokens_, token) > 0;
  parser_.set_stops_enabled(--tokens_before_stops_ < 0);
  const bool hidden =
      skip_special_tokens_ && vocabulary_.IsControl(token) && !syntax_->IsMark(piece);

  ReplyPart part;
  if (wants_logprobs_) part.tokens.push_back({std::move(sample), text_.characters()});
  // Clients list the end token among their stop strings, and still expect the reason for a reply
  // that the model ended.
  if (saw_end_token_) return part;
  const bool was_reasoning = parser_.is_reasoning();
  part.spans = hidden ? parser_.AppendHidden(piece) : parser_.Append(text_.Append(piece));
  if (was_reasoning || parser_.is_reasoning()) part.reasoning_tokens = 1;
  CountCalls(part.spans);
  if (parser_.too_deep()) CutShort();
  return part;
}

bool ReplyBuilder::ended() const {
  return saw_end_token_ || cut_short_ || !parser_.stop_string().empty() || parser_.complete();
}

void ReplyBuilder::Close() {
  last_spans_ = parser_.Finish(text_.Flush(), cut_short_);
  CountCalls(*last_spans_);
  ends_in_call_ = calls_ > 0 && !cut_short_ && parser_.stop_string().empty();
}

ReplyPart ReplyBuilder::Finish(Outcome outcome) {
  if (cut_short_ && outcome.reason == FinishReason::kStop) outcome.reason = FinishReason::kLength;
  const bool is_whole = outcome.reason == FinishReason::kStop;
  return {.spans = last_spans_ ? std::move(*last_spans_) : parser_.Finish(text_.Flush(), !is_whole),
          .outcome = std::move(outcome),
          .stop_string = parser_.stop_string(),
          .ends_in_call = is_whole && ends_in_call_};
}

void ReplyBuilder::CountCalls(const std::vector<ReplySpan>& spans) {
  calls_ += std::ranges::count(spans, ReplySpan::Kind::kCall, &ReplySpan::kind) -
            std::ranges::count(spans, ReplySpan::Kind::kRetraction, &ReplySpan::kind);
}

}  // namespace kvkeep
