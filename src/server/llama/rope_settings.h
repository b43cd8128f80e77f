// Reads how a graph rotates queries and keys. The nodes must not be claimed.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <vector>

#include "lib/attention/calibration.h"

namespace kvkeep {

// Radians for each position, of each pair of channels that a ROPE node rotates.
std::vector<float> RopeFrequencies(const ggml_tensor* rope);

// What it multiplies those channels by.
float RopeMagnitude(const ggml_tensor* rope);

// `keys` is what a node appends to the cache. The result is empty if they come from no RoPE node.
kernels::Rope RopeOfKeys(const ggml_tensor* keys, int32_t key_dim);

}  // namespace kvkeep
