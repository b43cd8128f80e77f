// Sizes and durations, as people write them.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "kvkeep/result.h"

namespace kvkeep {

// Reads `4096`, `512MiB`, `2GB` or `1.5 gib`. GB is 10^9 and GiB is 2^30; a bare G, which tools
// read either way, is refused. A fraction of a byte is dropped.
Result<int64_t> ParseByteSize(std::string_view text);

std::string FormatByteSize(int64_t bytes);

// Reads `250ms`, `30`, `30s`, `1.5m`, `12 h` or `7d`: from a millisecond to ten years.
Result<std::chrono::milliseconds> ParseDuration(std::string_view text);

}  // namespace kvkeep
