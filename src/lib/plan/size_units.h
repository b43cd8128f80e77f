// A report gives all its sizes in GiB and their kin, or all in GB and theirs.
#pragma once

#include <fmt/format.h>

#include <array>
#include <cstdint>
#include <string>

namespace kvkeep::plan {

enum class SizeUnits { kBinary, kDecimal };

inline std::string FormatSize(int64_t bytes, SizeUnits units) {
  const bool is_binary = units == SizeUnits::kBinary;
  constexpr std::array kPrefixes = {"", "K", "M", "G", "T", "P", "E"};
  const double step = is_binary ? 1024 : 1000;
  auto number = static_cast<double>(bytes);
  size_t power = 0;
  for (; number >= step; ++power) number /= step;
  return fmt::format("{:.{}f} {}{}B", number, power == 0 ? 0 : 1 + (number < 10), kPrefixes[power],
                     is_binary && power > 0 ? "i" : "");
}

}  // namespace kvkeep::plan
