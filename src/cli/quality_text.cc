#include "cli/quality_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "lib/base/files.h"
#include "lib/base/strings.h"
#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxTextFileBytes = size_t{32} << 20;
// Tokens this near a cut may differ from those of the whole text.
constexpr int64_t kUnsettledTokens = 64;

}  // namespace

Result<std::string> ReadTextFile(const std::filesystem::path& file) {
  Result<std::string> content = ReadSmallFile(file, kMaxTextFileBytes);
  if (!content) return content;
  std::string_view rest = WithoutByteOrderMark(*content);
  // A character that is cut short, as by `head -c`, is no sign of another encoding.
  rest = rest.substr(0, WholeCharactersLength(rest));
  if (rest.find('\0') != std::string_view::npos || ToValidUtf8(rest) != rest) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("{} is not UTF-8 text; save it as UTF-8", file.string()));
  }
  std::string text;
  char previous = 0;
  for (const char byte : rest) {
    if (byte != '\n' || previous != '\r') text += byte == '\r' ? '\n' : byte;
    previous = byte;
  }
  return text;
}

Result<quality::Text> TokenizeText(const Vocabulary& vocabulary, std::string_view text,
                                   int64_t max_tokens) {
  const int64_t enough = max_tokens + kUnsettledTokens;
  for (size_t bytes = 6 * enough;; bytes *= 2) {
    const std::string_view head = text.substr(0, WholeCharactersLength(text.substr(0, bytes)));
    Result<std::vector<Token>> tokens = vocabulary.Tokenize(head, /*add_special=*/true);
    if (!tokens) return Fail(tokens.error());
    if (std::ssize(*tokens) < enough && bytes < text.size()) continue;
    tokens->resize(std::min<int64_t>(std::ssize(*tokens), max_tokens));
    const bool begins_with_bos = !tokens->empty() && !vocabulary.bos_text().empty() &&
                                 vocabulary.Piece(tokens->front()) == vocabulary.bos_text();
    return quality::Text{std::move(*tokens), begins_with_bos};
  }
}

}  // namespace kvkeep
