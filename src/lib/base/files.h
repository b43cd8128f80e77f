// Small files, read and written whole, and locks on files.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep {

// A longer file is an error. Pipes work too.
Result<std::string> ReadSmallFile(const std::filesystem::path& path, size_t max_bytes);

// A folder that does not exist is empty.
Result<std::vector<std::filesystem::path>> ListFolder(const std::filesystem::path& folder);

// Makes it and those above it, durably and with mode 0700, unless they exist.
Status MakePrivateFolder(const std::filesystem::path& folder);

enum class IfPresent { kKeep, kReplace };

// Atomic and durable, with mode 0600. Makes the file's folder if need be.
Status WritePrivateFile(const std::filesystem::path& path, std::string_view content,
                        IfPresent if_present);

// Waits for the lock on `file`, which it makes if need be, and holds it during `work`. It keeps out
// other threads as well as other processes, and ends with its holder, even one that is killed.
Status WithFileLock(const std::filesystem::path& file, const std::function<Status()>& work);

}  // namespace kvkeep
