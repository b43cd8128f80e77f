// kvkeep's two folders. Either may not exist yet.
#pragma once

#include <filesystem>

#include "kvkeep/result.h"

namespace kvkeep {

// For what can be made again, such as converted models: $KVKEEP_HOME, else $XDG_CACHE_HOME/kvkeep,
// else ~/.cache/kvkeep.
Result<std::filesystem::path> HomeDirectory();

// For what cannot, which is the two entries below: $KVKEEP_HOME, else $XDG_STATE_HOME/kvkeep, else
// ~/.local/state/kvkeep, else the home folder. With none of those it fails with kUnavailable.
//
// It first moves them out of the home folder, where they used to be. A file is deleted there only
// once its copy is durable, so a crash or another process at the same work loses nothing.
Result<std::filesystem::path> OpenStateDirectory();

inline constexpr const char* kCacheKeyFile = "cache.key";
// If a file in this folder has a namesake with other content, it arrives as NAME-SUFFIX.
inline constexpr const char* kErasuresFolder = "erasures";

}  // namespace kvkeep
