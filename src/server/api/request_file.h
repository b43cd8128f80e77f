// Reads a file of request bodies: JSON objects, one after another or in an array. Each may take one
// line or many, and may be wrapped as the `body` of a line of OpenAI's Batch API.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep {

struct FiledRequest {
  int64_t line = 0;  // Where it begins, from 1.
  std::string body;  // An object, which ParseJson accepts.
};

// A file with no request, or over `max_bytes`, is an error. Pipes work too.
Result<std::vector<FiledRequest>> ReadRequestFile(const std::filesystem::path& path,
                                                  int64_t max_bytes);

// The error, with the file and the line ahead of its message.
Error AtLine(const std::filesystem::path& path, int64_t line, Error error);

}  // namespace kvkeep
