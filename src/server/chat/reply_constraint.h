// Holds one reply to a grammar, in pieces of work that are short enough to fit between steps. For
// the engine's thread. It borrows the vocabulary and the idle thread, and the vocabulary must
// outlive that thread too.
#pragma once

#include <future>
#include <memory>
#include <optional>
#include <span>

#include "lib/base/instant.h"
#include "server/chat/idle_thread.h"
#include "server/chat/reply_grammar.h"
#include "server/chat/reply_syntax.h"
#include "server/chat/token_search.h"
#include "server/llama/vocabulary.h"

namespace kvkeep {

class ReplyConstraint {
 public:
  ReplyConstraint(const Vocabulary& vocabulary, std::shared_ptr<const ReplySyntax> syntax,
                  const Grammar& grammar, IdleThread& idle_thread);
  ~ReplyConstraint();

  // Works on the choice of a token, and returns whether it is made. Until it is, call it again with
  // the same logits.
  bool Choose(Sampler& sampler, std::span<const float> logits, Instant until);

  // Nothing if no token of the vocabulary can go on with the reply, or if the status is bad.
  std::optional<Token> chosen() const { return search_.chosen(); }
  const Status& status() const { return status_; }

  // The reply goes on with this token, which the grammar allows.
  void Accept(Token token);

 private:
  class Check;

  void Begin(std::vector<Token> candidates);
  bool Finish(Instant until);

  const std::shared_ptr<Check> check_;  // The idle thread's, until `done_` is ready.
  IdleThread* const idle_thread_;       // Null unless the grammar is slow.
  std::future<void> done_;
  bool checking_ = false;
  TokenSearch search_;
  Status status_;
};

}  // namespace kvkeep
