// The id of an entry in a model's vocabulary. A plain value.
#pragma once

#include <cstdint>

namespace kvkeep {

using Token = int32_t;

}  // namespace kvkeep
