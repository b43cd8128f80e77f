// Reads a Hugging Face config.json.
#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <string_view>

#include "kvkeep/result.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::plan {

inline constexpr size_t kMaxConfigBytes = 64 << 20;

// What exporters write beside a config.json. The first that is there counts.
inline constexpr std::array<std::string_view, 3> kQuantisationFiles = {
    "hf_quant_config.json", "quantize_config.json", "quant_config.json"};

// A missing field, or a layout that is not known, is an error that names it.
Result<ModelSpec> ParseConfig(std::string_view json_text);

// `path` is the file, or a folder that holds config.json. Beside a file of that name, it also reads
// the quantisation, and weighs the checkpoint if that or its index is there.
Result<ModelSpec> ReadConfig(const std::filesystem::path& path);

}  // namespace kvkeep::plan
