// The mark that some editors and servers put at the start of UTF-8 text.
#pragma once

#include <string_view>

namespace kvkeep {

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

inline std::string_view WithoutByteOrderMark(std::string_view text) {
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

}  // namespace kvkeep
