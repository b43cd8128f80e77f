// For text in which the case of ASCII letters does not matter.
#pragma once

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>

namespace kvkeep {

inline std::string ToLower(std::string_view text) {
  std::string lower(text.size(), '\0');
  std::ranges::transform(text, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

}  // namespace kvkeep
