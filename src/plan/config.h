// Reads a Hugging Face config.json.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>

#include "kvkeep/result.h"
#include "plan/model_spec.h"

namespace kvkeep::plan {

inline constexpr size_t kMaxConfigBytes = 8 << 20;

// A missing field, or a layout that is not known, is an error that names it.
Result<ModelSpec> ParseConfig(std::string_view json_text);

// `path` is the file, or a folder that holds config.json.
Result<ModelSpec> ReadConfig(const std::filesystem::path& path);

}  // namespace kvkeep::plan
