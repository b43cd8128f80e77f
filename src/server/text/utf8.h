// Makes valid UTF-8 of bytes that need not be.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kvkeep {

// Replaces each ill-formed sequence with U+FFFD, in the way that Unicode recommends.
std::string ToValidUtf8(std::string_view bytes);

// The length of `bytes` without a last character that more bytes could still complete.
size_t WholeCharactersLength(std::string_view bytes);

int64_t CountCharacters(std::string_view valid_utf8);

// Removes the first character of a text that has one.
char32_t TakeCharacter(std::string_view& valid_utf8);

}  // namespace kvkeep
