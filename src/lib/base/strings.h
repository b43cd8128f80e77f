// Small operations on text. They treat it as bytes, so UTF-8 passes through unchanged.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

namespace kvkeep {

// What some editors and servers put at the start of UTF-8 text.
inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

inline std::string_view WithoutByteOrderMark(std::string_view text) {
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

// Without the spaces, tabs and line ends around it.
inline std::string_view Trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

// Of ASCII letters only.
std::string ToLower(std::string_view text);

// Reads a part of a URL. Nothing if a `%` is not followed by two hexadecimal digits.
std::optional<std::string> PercentDecode(std::string_view text);

}  // namespace kvkeep
