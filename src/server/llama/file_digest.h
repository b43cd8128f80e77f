// The digest of a file's content, remembered under HomeDirectory() so that a large model is hashed
// once. Safe from any thread or process.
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

// A conversion lists, under `kvkeep.added_keys`, metadata that it has gained and that has no
// bearing on KV. Its digest is that of the file without those keys, so gaining them loses no stored
// block.
//
// Empty for a file with no such list. Only keys of sampling, of the tokenizer and of kvkeep are
// left out, whatever the list says, so no file can take the digest of one with other weights.
Result<FileHead> HeadWithoutAddedKeys(const std::filesystem::path& gguf);

// In hex. It is remembered by device, inode, size, change time and a fast checksum of the content.
// A home that cannot be written, or a damaged record, only costs time. `head` takes the place of
// the content's start.
Result<std::string> FileDigest(const std::filesystem::path& file, const FileHead& head = {});

// Differs after the file has been changed or replaced. Empty if it cannot be read.
std::string FileState(const std::filesystem::path& file);

}  // namespace kvkeep
