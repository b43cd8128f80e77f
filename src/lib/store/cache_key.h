// The key under which tenants' secrets are stored. Whoever lacks it can read nothing in any tier.
#pragma once

#include <filesystem>

#include "kvkeep/result.h"
#include "lib/base/digest.h"

namespace kvkeep {

// The file holds at least 32 bytes of anything. A BOM, line ends, spaces and the case of a
// hexadecimal key do not count, so that a text key survives an editor.
Result<Digest> ReadCacheKey(const std::filesystem::path& file);

// Makes the file first, unless it exists.
Result<Digest> ReadOrMakeCacheKey(const std::filesystem::path& file);

}  // namespace kvkeep
