#include "server/text/utf8.h"

#include <unicode/utf8.h>

#include <algorithm>

namespace kvkeep {

std::string ToValidUtf8(std::string_view bytes) {
  std::string text;
  const char* data = bytes.data();
  const int64_t size = std::ssize(bytes);
  for (int64_t next = 0; next < size;) {
    const int64_t start = next;
    UChar32 character = 0;
    U8_NEXT(data, next, size, character);  // NOLINT(bugprone-*): the inside of ICU's macro.
    text += character < 0 ? "\uFFFD" : bytes.substr(start, next - start);
  }
  return text;
}

size_t WholeCharactersLength(std::string_view bytes) {
  const char* data = bytes.data();
  auto length = static_cast<int32_t>(bytes.size());
  U8_TRUNCATE_IF_INCOMPLETE(data, 0, length);
  return length;
}

int64_t CountCharacters(std::string_view valid_utf8) {
  return std::ranges::count_if(valid_utf8, [](char byte) { return !U8_IS_TRAIL(byte); });
}

char32_t TakeCharacter(std::string_view& valid_utf8) {
  const char* data = valid_utf8.data();
  int64_t length = 0;
  UChar32 character = 0;
  U8_NEXT(data, length, std::ssize(valid_utf8), character);  // NOLINT(bugprone-*): as above.
  valid_utf8.remove_prefix(length);
  return character;
}

std::string Utf8Decoder::Append(std::string_view bytes) {
  const std::string pending = unfinished_character_ + std::string(bytes);
  const size_t whole = WholeCharactersLength(pending);
  unfinished_character_ = pending.substr(whole);
  std::string text = ToValidUtf8(std::string_view(pending).substr(0, whole));
  characters_ += CountCharacters(text);
  return text;
}

}  // namespace kvkeep
