// Holds one reply to a grammar, in pieces of work that are short enough to fit between steps. For
// one thread at a time. It borrows the vocabulary and the idle thread, and the vocabulary must
// outlive that thread too.
//
// A lazy grammar is not even parsed before its trigger. Until then the reply has the tokens that it
// would have with no grammar, at the cost of a search in its last few bytes.
#pragma once

#include <future>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "lib/base/instant.h"
#include "server/chat/idle_thread.h"
#include "server/chat/reply_grammar.h"
#include "server/chat/reply_syntax.h"
#include "server/chat/trigger_watch.h"
#include "server/llama/sampler.h"
#include "server/llama/vocabulary.h"

namespace kvkeep {

// Samples one token among those that a grammar allows, and has as few checked as it can.
//
// Checking the whole vocabulary is slow. A model mostly picks an allowed token by itself, and
// nearly always once the likeliest of those that are refused are out of its way.
class TokenSearch {
 public:
  // Takes those of the last candidates that are allowed, in their order, and at first none. Returns
  // the next candidates, or none when the search is over.
  std::vector<Token> Next(Sampler& sampler, std::span<const float> logits,
                          const std::vector<Token>& allowed);

  // For a first draw that has been made already. It is the one candidate.
  void SkipFirstDraw() { asked_ = Asked::kFirstDraw; }

  // Once it is over. Nothing if no token is allowed.
  std::optional<Token> chosen() const { return chosen_; }

 private:
  enum class Asked { kNothing, kFirstDraw, kLikeliest, kSecondDraw, kAll };

  Asked asked_ = Asked::kNothing;
  std::vector<Token> likeliest_;
  std::optional<Token> chosen_;
};

class ReplyConstraint {
 public:
  ReplyConstraint(const Vocabulary& vocabulary, std::shared_ptr<const ReplySyntax> syntax,
                  const Grammar& grammar, IdleThread& idle_thread);
  ~ReplyConstraint();

  // Whether the grammar is lazy, and has not begun to hold the reply.
  bool awaits_trigger() const { return check_ == nullptr; }

  // Whether Choose waits for the idle thread.
  bool is_slow() const { return idle_thread_ != nullptr; }

  // Works on the choice of a token, and returns whether it is made. Until it is, call it again with
  // the same logits.
  bool Choose(Sampler& sampler, std::span<const float> logits, Instant until);

  // Nothing if no token of the vocabulary can go on with the reply, or if the status is bad.
  std::optional<Token> chosen() const { return awaits_trigger() ? drawn_ : search_.chosen(); }
  const Status& status() const { return status_; }

  // The reply goes on with this token, which the grammar allows.
  void Accept(Token token);

 private:
  class Check;

  bool DrawFreely(Sampler& sampler, std::span<const float> logits);
  void Begin(std::vector<Token> candidates);
  bool Finish(Instant until);

  const Vocabulary& vocabulary_;
  const std::shared_ptr<const ReplySyntax> syntax_;
  std::optional<TriggerWatch> watch_;  // If the grammar is lazy.
  std::optional<Token> drawn_;         // Before the trigger.
  std::shared_ptr<Check> check_;       // Null before it. The idle thread's, until `done_` is ready.
  IdleThread* const idle_thread_;      // Null unless the grammar is slow.
  std::future<void> done_;
  bool checking_ = false;
  TokenSearch search_;
  Status status_;
};

}  // namespace kvkeep
