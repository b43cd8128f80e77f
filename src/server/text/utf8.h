// Makes valid UTF-8 of bytes that need not be.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace kvkeep {

// Replaces each ill-formed sequence with U+FFFD, in the way that Unicode recommends.
std::string ToValidUtf8(std::string_view bytes);

// The length of `bytes` without a last character that more bytes could still complete.
size_t WholeCharactersLength(std::string_view bytes);

int64_t CountCharacters(std::string_view valid_utf8);

// Removes the first character of a text that has one.
char32_t TakeCharacter(std::string_view& valid_utf8);

// Turns the bytes of generated tokens into text, which does not depend on how they were split.
class Utf8Decoder {
 public:
  // An unfinished character is held back.
  std::string Append(std::string_view bytes);

  // Call it last.
  std::string Flush() { return ToValidUtf8(std::exchange(unfinished_character_, {})); }

  bool is_whole() const { return unfinished_character_.empty(); }
  int64_t characters() const { return characters_; }  // Whole ones so far.

 private:
  std::string unfinished_character_;
  int64_t characters_ = 0;
};

}  // namespace kvkeep
