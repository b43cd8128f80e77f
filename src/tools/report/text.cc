#include "tools/report/text.h"

#include <fmt/format.h>

#include <cmath>

namespace kvkeep::report {

std::string Printable(std::string_view text) {
  std::string printable;
  for (const unsigned char byte : text) {
    // Some terminals also obey U+0080 to U+009F, which are C2 80 to C2 9F in UTF-8.
    const bool ends_c1_control = printable.ends_with('\xC2') && byte >= 0x80 && byte < 0xA0;
    if (ends_c1_control) printable.pop_back();
    printable += ends_c1_control || byte < 0x20 || byte == 0x7F ? ' ' : static_cast<char>(byte);
  }
  return printable;
}

std::string Escape(std::string_view text) {
  std::string escaped;
  for (const char byte : Printable(text)) {
    if (std::string_view("&<>\"'").find(byte) == std::string_view::npos) {
      escaped += byte;
    } else {
      escaped += fmt::format("&#{:d};", byte);
    }
  }
  return escaped;
}

std::string FormatNumber(double value) {
  const double size = std::abs(value);
  if (size < 100 || size >= 1e15) return fmt::format("{:.3g}", value);
  return fmt::format("{}{}", value < 0 ? "-" : "", fmt::group_digits(std::llround(size)));
}

std::string FormatCount(int64_t count) { return fmt::to_string(fmt::group_digits(count)); }

std::string FormatCount(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", FormatCount(count), noun, count == 1 ? "" : "s");
}

std::string FormatPercent(double share) { return fmt::format("{:.1f}%", 100 * share); }

}  // namespace kvkeep::report
