// Keeps other processes and threads from the same work. A lock ends with its holder, even if
// killed.
#pragma once

#include <filesystem>
#include <functional>

#include "kvkeep/result.h"

namespace kvkeep {

// Waits for the lock on `file`, which it makes if need be, and holds it during `work`.
Status WithFileLock(const std::filesystem::path& file, const std::function<Status()>& work);

}  // namespace kvkeep
