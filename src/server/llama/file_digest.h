// The digest of a file's content, remembered under HomeDirectory() so that a large model is hashed
// once. Safe from any thread or process.
#pragma once

#include <filesystem>
#include <string>

#include "kvkeep/result.h"
#include "server/llama/added_keys.h"

namespace kvkeep {

// In hex. It is remembered by device, inode, size, change time and a fast checksum of the content.
// A home that cannot be written, or a damaged record, only costs time. `head` takes the place of
// the content's start.
Result<std::string> FileDigest(const std::filesystem::path& file, const FileHead& head = {});

// Differs after the file has been changed or replaced. Empty if it cannot be read.
std::string FileState(const std::filesystem::path& file);

}  // namespace kvkeep
