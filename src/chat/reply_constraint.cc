#include "chat/reply_constraint.h"

#include <string_view>

#include "chat/utf8.h"

namespace kvkeep {

std::optional<Sample> ReplyConstraint::Next(Sampler& sampler, std::span<const float> logits) {
  if (!grammar_) return std::nullopt;
  std::optional<Sample> sample = sampler.NextAllowed(logits, [this](std::vector<Token>& tokens) {
    grammar_->Filter(tokens);
    std::erase_if(tokens, [this](Token token) { return !IsText(token); });
  });
  if (!sample || !grammar_->Accept(sample->chosen.token)) return std::nullopt;
  unfinished_character_ += vocabulary_.Piece(sample->chosen.token);
  unfinished_character_.erase(0, WholeCharactersLength(unfinished_character_));
  return sample;
}

// The client must get the characters that the grammar saw. libllama would also pass control tokens,
// which are hidden, ill-formed UTF-8, which is replaced, and whatever follows a zero byte.
bool ReplyConstraint::IsText(Token token) const {
  if (vocabulary_.EndsGeneration(token)) return unfinished_character_.empty();
  const std::string piece = vocabulary_.Piece(token);
  if (vocabulary_.IsControl(token) && !syntax_.IsMark(piece)) return false;
  const std::string bytes = unfinished_character_ + piece;
  const std::string_view whole = std::string_view(bytes).substr(0, WholeCharactersLength(bytes));
  return piece.find('\0') == std::string::npos && ToValidUtf8(whole) == whole;
}

}  // namespace kvkeep
