// What is done with a GGUF file without loading its model. Thread-safe.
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

// Reads none of the weights, which need not even be there. For a split model, `gguf` is the first
// part, and the others' headers are read too.
Result<GgufHeader> ReadGgufHeader(const std::filesystem::path& gguf);

// Rewrites a file with llama.cpp's quantiser. `file_type` is a value of GGUF's `general.file_type`.
// A failure may leave part of `destination`.
Status Quantize(const std::filesystem::path& source, const std::filesystem::path& destination,
                int file_type);

}  // namespace kvkeep
