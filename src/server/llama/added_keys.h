// A conversion lists, under `kvkeep.added_keys`, metadata that it has gained and that has no
// bearing on KV (python/kvkeep/_jobs/convert/added_keys.py). Its digest is that of the file without
// those keys, so gaining them loses no stored block. Thread-safe.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "kvkeep/result.h"

namespace kvkeep {

// What to read in place of the start of a file.
struct FileHead {
  std::string content;
  int64_t replaced_bytes = 0;
};

// Empty for a file with no such list. Only keys of sampling, of the tokenizer and of kvkeep are
// left out, whatever the list says, so no file can take the digest of one with other weights.
Result<FileHead> HeadWithoutAddedKeys(const std::filesystem::path& gguf);

}  // namespace kvkeep
