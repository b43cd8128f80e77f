#include "lib/base/units.h"

#include <fmt/format.h>

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>

namespace kvkeep {
namespace {

// A number that is not negative, times the scale of the unit that follows it.
std::optional<double> ParseQuantity(std::string_view text,
                                    const std::map<std::string, double>& units) {
  const size_t start = std::min(text.find_first_not_of(' '), text.size());
  double number = 0;
  const auto [rest, error] =
      std::from_chars(text.data() + start, text.data() + text.size(), number);
  std::string unit;
  for (const unsigned char letter : text.substr(rest - text.data())) {
    if (std::isspace(letter) == 0) unit += static_cast<char>(std::tolower(letter));
  }
  const auto scale = units.find(unit);
  if (error != std::errc() || scale == units.end() || !(number >= 0)) return std::nullopt;
  return number * scale->second;
}

}  // namespace

Result<int64_t> ParseByteSize(std::string_view text) {
  static const std::map<std::string, double> kUnits = {
      {"", 1},        {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12},   {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40},
      {"ki", 0x1p10}, {"mi", 0x1p20},  {"gi", 0x1p30},  {"ti", 0x1p40}};
  const std::optional<double> quantity = ParseQuantity(text, kUnits);
  if (!quantity) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("'{}' is not a size; write one such as 512MiB, 2GB or 1048576", text));
  }
  // The nudge undoes the rounding of a decimal fraction: 4.1 * 1e6 is just under 4,100,000.
  const double bytes = *quantity + 0.01;
  if (bytes >= 0x1p53) {
    return Fail(ErrorCode::kInvalidArgument, fmt::format("'{}' is too large a size", text));
  }
  return static_cast<int64_t>(bytes);
}

std::string FormatByteSize(int64_t bytes) {
  constexpr std::array kNames = {"B", "KiB", "MiB", "GiB", "TiB"};
  auto number = static_cast<double>(bytes);
  size_t unit = 0;
  for (; number >= 1024 && unit + 1 < kNames.size(); ++unit) number /= 1024;
  return fmt::format("{:.4g} {}", number, kNames[unit]);
}

Result<std::chrono::milliseconds> ParseDuration(std::string_view text) {
  static const std::map<std::string, double> kUnits = {
      {"ms", 1}, {"", 1e3}, {"s", 1e3}, {"m", 60e3}, {"min", 60e3}, {"h", 3600e3}, {"d", 86400e3}};
  const double milliseconds = ParseQuantity(text, kUnits).value_or(0);
  if (milliseconds < 1 || milliseconds > 3650 * kUnits.at("d")) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("'{}' is not a time from 1ms to 3650d; write one such as 250ms, 30s, "
                            "5m, 12h or 7d",
                            text));
  }
  return std::chrono::milliseconds(std::llround(milliseconds));
}

}  // namespace kvkeep
