// Rewrites a GGUF file with llama.cpp's quantiser. Safe to call from any thread.
#pragma once

#include <filesystem>

#include "kvkeep/result.h"

namespace kvkeep {

// `file_type` is a value of GGUF's `general.file_type`. A failure may leave part of `destination`.
Status Quantize(const std::filesystem::path& source, const std::filesystem::path& destination,
                int file_type);

}  // namespace kvkeep
