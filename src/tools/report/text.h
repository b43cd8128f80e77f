// Numbers and other people's text, made fit to show.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kvkeep::report {

// For a terminal: control characters become spaces.
std::string Printable(std::string_view text);

// For HTML or SVG, in an element or in a quoted attribute.
std::string Escape(std::string_view text);

// Three significant digits, or all those before the point: 0.123, 12.3, 12,346.
std::string FormatNumber(double value);

std::string FormatCount(int64_t count);                         // 12,346
std::string FormatCount(int64_t count, std::string_view noun);  // 1 token, 12,346 tokens
std::string FormatPercent(double share);                        // 12.3%

}  // namespace kvkeep::report
