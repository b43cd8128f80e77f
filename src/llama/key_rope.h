// Reads from a graph how RoPE turned the keys that it stores.
#pragma once

#include <ggml.h>

#include "kernels/calibration.h"

namespace kvkeep {

// `keys` is what a node appends to the cache. The result is empty if they come from no RoPE node.
kernels::Rope RopeOfKeys(const ggml_tensor* keys, int32_t key_dim);

}  // namespace kvkeep
