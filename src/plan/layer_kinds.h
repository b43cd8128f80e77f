// What each layer of a config.json keeps from one token to the next.
#pragma once

#include <vector>

#include "plan/config_fields.h"

namespace kvkeep::plan {

enum class LayerKind { kFull, kSliding, kChunked, kRecurrent, kStateless };

// One for each layer. Faults are left in `config`.
std::vector<LayerKind> ReadLayerKinds(ConfigFields& config);

}  // namespace kvkeep::plan
