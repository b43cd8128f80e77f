// Numbers and other people's text, made fit to show.
#pragma once

#include <string>
#include <string_view>

namespace kvkeep::report {

// For a terminal: control characters become spaces.
std::string Printable(std::string_view text);

// For HTML or SVG, in an element or in a quoted attribute.
std::string Escape(std::string_view text);

// Three significant digits, or all those before the point: 0.123, 12.3, 12,346.
std::string FormatNumber(double value);

}  // namespace kvkeep::report
