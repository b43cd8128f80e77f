#include "server/llama/grammar_sampler.h"

#include <llama.h>

#include "server/llama/runtime.h"

namespace kvkeep {

GrammarSampler::GrammarSampler(const Vocabulary& vocabulary, llama_sampler* sampler,
                               std::string_view gbnf)
    : vocabulary_(&vocabulary), sampler_(sampler, llama_sampler_free), unique_(gbnf) {}

Result<GrammarSampler> GrammarSampler::Create(const Vocabulary& vocabulary,
                                              const std::string& gbnf) {
  llama_sampler* sampler = nullptr;
  return CallLlama(ErrorCode::kInternal,
                   [&] {
                     sampler = llama_sampler_init_grammar(vocabulary.vocab(), gbnf.c_str(), "root");
                     return sampler != nullptr;
                   })
      .map([&] { return GrammarSampler(vocabulary, sampler, gbnf); });
}

void GrammarSampler::Filter(std::vector<Token>& tokens) const {
  std::vector<llama_token_data> candidates;
  candidates.reserve(tokens.size());
  for (const Token token : tokens) {
    // libllama takes some ordinary tokens for ends, and would let their text follow a whole reply.
    if (llama_vocab_is_eog(vocabulary_->vocab(), token) == vocabulary_->EndsGeneration(token)) {
      candidates.push_back({.id = token});
    }
  }
  tokens.clear();
  llama_token_data_array array{
      .data = candidates.data(), .size = candidates.size(), .selected = -1};
  const Status applied = CallLlama(ErrorCode::kInternal, [&] {
    llama_sampler_apply(sampler_.get(), &array);
    return true;
  });
  // It sets the logit of a token that it refuses to minus infinity.
  for (const llama_token_data& candidate : candidates) {
    if (!applied || candidate.logit != 0) continue;
    if (!unique_.is_needed() || unique_.Allows(vocabulary_->Piece(candidate.id))) {
      tokens.push_back(candidate.id);
    }
  }
}

Status GrammarSampler::Accept(Token token) {
  if (unique_.is_needed()) unique_.Add(vocabulary_->Piece(token));
  return CallLlama(ErrorCode::kInternal, [&] {
    llama_sampler_accept(sampler_.get(), token);
    return true;
  });
}

}  // namespace kvkeep
