// Holds one reply to a grammar. It borrows the vocabulary and the syntax. For the engine's thread.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "chat/reply_syntax.h"
#include "llama/grammar_sampler.h"
#include "llama/sampler.h"
#include "llama/vocabulary.h"

namespace kvkeep {

class ReplyConstraint {
 public:
  ReplyConstraint(const Vocabulary& vocabulary, const ReplySyntax& syntax, const std::string& gbnf)
      : vocabulary_(vocabulary),
        syntax_(syntax),
        grammar_(GrammarSampler::Create(vocabulary, gbnf)) {}

  // Nothing if no token of the vocabulary can go on with the reply. Do not call it after that.
  std::optional<Sample> Next(Sampler& sampler, std::span<const float> logits);

 private:
  bool IsText(Token token) const;

  const Vocabulary& vocabulary_;
  const ReplySyntax& syntax_;
  Result<GrammarSampler> grammar_;
  std::string unfinished_character_;
};

}  // namespace kvkeep
