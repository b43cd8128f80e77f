#include "server/text/detokenize.h"

#include "server/text/utf8.h"

namespace kvkeep {

Result<std::string> Detokenize(const Vocabulary& vocabulary, std::span<const Token> tokens) {
  constexpr size_t kMaxBytes = 16 << 20;
  std::string text;
  for (const Token token : tokens) {
    text += vocabulary.Piece(token);
    if (text.size() <= kMaxBytes) continue;
    return Fail(ErrorCode::kInvalidArgument, "The tokens' text is over the limit of 16 MiB.");
  }
  if (text.starts_with(' ')) {
    const auto word = vocabulary.Tokenize("a", /*add_special=*/false);
    if (word && !word->empty() && vocabulary.Piece(word->front()).starts_with(' '))
      text.erase(0, 1);
  }
  return ToValidUtf8(text);
}

}  // namespace kvkeep
