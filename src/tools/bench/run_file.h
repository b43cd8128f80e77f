// A run as JSON, which users keep. docs/internals/bench.md describes the format.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "kvkeep/result.h"
#include "tools/bench/run.h"

namespace kvkeep::bench {

std::string ToJson(const Run& run);

// Ignores fields that it does not know, so that adding one needs no new version.
Result<Run> ParseRun(std::string_view json);
Result<Run> ReadRun(const std::filesystem::path& path);

}  // namespace kvkeep::bench
