// Reads what a GGUF file says of itself, and none of its weights, which need not even be there.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "kvkeep/result.h"

namespace kvkeep {

struct GgufHeader {
  // Strings, integers and short lists of integers by key, less the tokenizer's. A boolean is 0
  // or 1.
  nlohmann::ordered_json metadata = nlohmann::ordered_json::object();
  int64_t weight_bytes = 0;
  int64_t parameters = 0;
  int64_t expert_parameters = 0;  // Those of `parameters` among which a router chooses.
};

// For a split model, `gguf` is the first part, and the others' headers are read too.
Result<GgufHeader> ReadGgufHeader(const std::filesystem::path& gguf);

}  // namespace kvkeep
