// Makes a process quantise with the constants that its stores' blocks were made with.
#pragma once

#include <functional>
#include <string_view>

#include "kvkeep/engine.h"
#include "lib/store/backends.h"

namespace kvkeep {

// The fingerprint under which blocks are named: the adopted one, or else the model's own.
const std::string& ServedNumericsId(const ModelInfo& info, const EngineOptions& options);

// If a store has other KV constants for this model and setting, offers them to `adopt`, which puts
// them in `info` or fails. Then has every store keep those of `info` beside its blocks.
void ShareKvConstants(const ModelInfo& info, const EngineOptions& options, TierBackends& backends,
                      const std::function<Status(std::string_view)>& adopt);

}  // namespace kvkeep
