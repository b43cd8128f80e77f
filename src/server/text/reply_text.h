// Turns the bytes of generated tokens into valid UTF-8. The text does not depend on how the bytes
// were split into tokens. Use it from one thread at a time.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "server/text/utf8.h"

namespace kvkeep {

class ReplyText {
 public:
  // An unfinished character is held back.
  std::string Append(std::string_view bytes) {
    const std::string pending = unfinished_character_ + std::string(bytes);
    const size_t whole = WholeCharactersLength(pending);
    unfinished_character_ = pending.substr(whole);
    std::string text = ToValidUtf8(std::string_view(pending).substr(0, whole));
    characters_ += CountCharacters(text);
    return text;
  }

  // Call it last.
  std::string Flush() { return ToValidUtf8(std::exchange(unfinished_character_, {})); }

  bool is_whole() const { return unfinished_character_.empty(); }
  int64_t characters() const { return characters_; }  // Whole ones so far.

 private:
  std::string unfinished_character_;
  int64_t characters_ = 0;
};

}  // namespace kvkeep
