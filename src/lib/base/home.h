// kvkeep's two folders. Either may not exist yet.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "kvkeep/result.h"

namespace kvkeep {

// For what can be made again, such as converted models: $KVKEEP_HOME, else $XDG_CACHE_HOME/kvkeep,
// else ~/.cache/kvkeep.
Result<std::filesystem::path> HomeDirectory();

// For what cannot: the two entries below, and `revisions-v1/`, the revisions of models. It is
// $XDG_STATE_HOME/kvkeep, else $KVKEEP_HOME, else ~/.local/state/kvkeep; docs/internals/tenants.md
// has the two cases in which the home folder stands in. With neither folder it fails with
// kUnavailable.
Result<std::filesystem::path> FindStateDirectory();

// The same, but it first moves the two entries out of the home folder, where they used to be, and
// leaves links there. A file is deleted only once its copy is durable, so a crash loses nothing.
Result<std::filesystem::path> OpenStateDirectory(
    const std::function<void(std::string_view)>& notify = [](std::string_view) {});

// The home folder's if it has one, since its stores were written with that, and otherwise
// `state`'s.
std::filesystem::path DefaultCacheKeyFile(const std::filesystem::path& state);

inline constexpr const char* kCacheKeyFile = "cache.key";
// If a file in this folder has a namesake with other content, it arrives as NAME-SUFFIX.
inline constexpr const char* kErasuresFolder = "erasures";

}  // namespace kvkeep
