// libllama's grammar sampler, following one reply. It borrows the vocabulary. Use it from one
// thread at a time.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "kvkeep/token.h"
#include "server/llama/unique_members.h"
#include "server/llama/vocabulary.h"

struct llama_sampler;  // NOLINT(readability-identifier-naming): libllama's.

namespace kvkeep {

class GrammarSampler {
 public:
  // The grammar starts at its rule `root`. libllama prints one that it cannot parse.
  static Result<GrammarSampler> Create(const Vocabulary& vocabulary, const std::string& gbnf);

  // Removes the tokens whose text cannot come next. An end token can once the grammar is complete.
  void Filter(std::vector<Token>& tokens) const;

  // `token` has passed the filter. After a failure, the sampler is of no more use.
  Status Accept(Token token);

 private:
  GrammarSampler(const Vocabulary& vocabulary, llama_sampler* sampler, std::string_view gbnf);

  void FilterByGrammar(llama_sampler* state, std::vector<Token>& tokens) const;
  // Whether the member that `ahead` and then `token` go on with can end as a new one. `state` has
  // read the reply and `ahead`.
  bool CanDiffer(const llama_sampler* state, std::string ahead, Token token,
                 int32_t& forks_left) const;

  const Vocabulary* vocabulary_;
  std::unique_ptr<llama_sampler, void (*)(llama_sampler*)> sampler_;
  UniqueMembers unique_;
  std::vector<Token> bytes_;  // The tokens of one byte, if `unique_` is needed.
};

}  // namespace kvkeep
