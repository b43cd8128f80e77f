// Turns the tokens of one reply into its parts. It borrows the vocabulary.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvkeep/request.h"
#include "server/chat/reply_grammar.h"
#include "server/chat/reply_parser.h"
#include "server/llama/sampler.h"
#include "server/llama/vocabulary.h"
#include "server/text/utf8.h"

namespace kvkeep {

struct ReplyOptions {
  SamplingOptions sampling;
  StopStrings stop_strings;        // One that the first `min_tokens` complete does not count.
  std::vector<Token> stop_tokens;  // Each is as the model's end token, even with `ignore_eos`.
  bool ignore_eos = false;
  bool skip_special_tokens = true;
  // Never null. A request's replies share it.
  std::shared_ptr<const ReplySyntax> syntax = std::make_shared<ReplySyntax>();
  std::optional<Grammar> grammar;
};

class ScoredPrompt;

struct ScoredToken {
  Sample sample;  // Nothing predicts a prompt's first token, so its log-probability is NaN.
  int64_t text_offset = 0;  // Whole characters of the reply that came before it.
};

// A stretch of a reply. The last one has the outcome.
struct ReplyPart {
  std::vector<ReplySpan> spans;
  std::vector<ScoredToken> tokens;  // Only if log-probabilities were asked for.
  std::optional<Outcome> outcome;
  std::string stop_string;       // With the outcome, if one ended the reply.
  int32_t cached_tokens = 0;     // Of the prompt. A stream may need it before the outcome.
  int32_t reasoning_tokens = 0;  // Of this stretch, with the marks around the reasoning.
  bool ends_in_call = false;     // With the outcome: the client is to run a tool.
  bool only_echoes = false;      // It repeats some of the prompt, and has no generated token.
  std::shared_ptr<const ScoredPrompt> prompt_scores;  // With the outcome, if they are asked for.

  void Append(ReplyPart next);
  std::string Joined(ReplySpan::Kind kind) const;
};

// Hears from a decoder, on any of the engine's threads, and from several at once. `choice` counts
// the replies to one prompt.
struct ReplySink {
  std::function<void()> admitted;
  std::function<void(size_t choice, ReplyPart part)> receive;
};

class ReplyBuilder {
 public:
  ReplyBuilder(const Vocabulary& vocabulary, const ReplyOptions& options);

  ReplyPart Add(Sample sample);
  // The reply cannot go on, though it is not whole.
  void CutShort() { cut_short_ = true; }
  bool ended() const;
  // For a reply that has ended, and will be finished as such. Only now does the parser tell whether
  // the last call is whole, and give one that it had held back.
  void Close();
  bool ends_in_call() const { return ends_in_call_; }  // Once it is closed.
  bool CanEndReasoning() const { return parser_.is_reasoning() && text_.is_whole(); }
  ReplyPart Finish(Outcome outcome);

 private:
  void CountCalls(const std::vector<ReplySpan>& spans);

  const Vocabulary& vocabulary_;
  const std::vector<Token> stop_tokens_;
  const bool ignore_eos_;
  const bool skip_special_tokens_;
  const bool wants_logprobs_;
  const std::shared_ptr<const ReplySyntax> syntax_;
  Utf8Decoder text_;
  ReplyParser parser_;
  int64_t tokens_before_stops_;
  bool saw_end_token_ = false;
  bool cut_short_ = false;
  int64_t calls_ = 0;  // Begun, and not retracted.
  bool ends_in_call_ = false;
  std::optional<std::vector<ReplySpan>> last_spans_;  // From Close.
};

}  // namespace kvkeep
