#include "server/llama/grammar_sampler.h"

#include <llama.h>

#include <algorithm>

#include "server/llama/runtime.h"

namespace kvkeep {
namespace {

// A member that needs more to show that it can differ is refused.
constexpr int32_t kMaxForksAhead = 32;

Status AcceptInGrammar(llama_sampler* state, Token token) {
  return CallLlama(ErrorCode::kInternal, [&] {
    llama_sampler_accept(state, token);
    return true;
  });
}

}  // namespace

GrammarSampler::GrammarSampler(const Vocabulary& vocabulary, llama_sampler* sampler,
                               std::string_view gbnf)
    : vocabulary_(&vocabulary), sampler_(sampler, llama_sampler_free), unique_(gbnf) {
  for (Token token = 0; unique_.is_needed() && token < vocabulary.size(); ++token) {
    if (vocabulary.Piece(token).size() == 1) bytes_.push_back(token);
  }
}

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
  FilterByGrammar(sampler_.get(), tokens);
  if (!unique_.is_needed()) return;
  std::erase_if(tokens, [&](Token token) {
    const std::string piece = vocabulary_->Piece(token);
    int32_t forks_left = kMaxForksAhead;
    return !unique_.Allows(piece) ||
           (unique_.MayRepeat(piece) && !CanDiffer(sampler_.get(), "", token, forks_left));
  });
}

// It follows the grammar a byte at a time, for as long as the member is like an earlier one.
bool GrammarSampler::CanDiffer(const llama_sampler* state, std::string ahead, Token token,
                               int32_t& forks_left) const {
  if (--forks_left < 0) return false;
  const std::unique_ptr<llama_sampler, decltype(&llama_sampler_free)> fork(
      llama_sampler_clone(state), llama_sampler_free);
  while (AcceptInGrammar(fork.get(), token)) {
    ahead += vocabulary_->Piece(token);
    std::vector<Token> next = bytes_;
    FilterByGrammar(fork.get(), next);
    if (next.empty()) return true;  // Only longer tokens go on, so it cannot be told.
    const auto with = [&](Token byte) { return ahead + vocabulary_->Piece(byte); };
    std::erase_if(next, [&](Token byte) { return !unique_.Allows(with(byte)); });
    if (next.empty()) return false;
    if (std::ranges::any_of(next, [&](Token byte) { return !unique_.MayRepeat(with(byte)); })) {
      return true;
    }
    token = next[0];
    for (const Token other : next) {
      if (with(other) != with(token) && CanDiffer(fork.get(), ahead, other, forks_left))
        return true;
    }
  }
  return false;
}

void GrammarSampler::FilterByGrammar(llama_sampler* state, std::vector<Token>& tokens) const {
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
    llama_sampler_apply(state, &array);
    return true;
  });
  // It sets the logit of a token that it refuses to minus infinity.
  for (const llama_token_data& candidate : candidates) {
    if (applied && candidate.logit == 0) tokens.push_back(candidate.id);
  }
}

Status GrammarSampler::Accept(Token token) {
  if (unique_.is_needed()) unique_.Add(vocabulary_->Piece(token));
  return AcceptInGrammar(sampler_.get(), token);
}

}  // namespace kvkeep
