// ggml runs a graph on one thread. Large nodes that are left to it are cut into slices of whole
// rows, which its own kernels compute on the team's threads, with the bits of the whole node.
#pragma once

#include <ggml.h>

#include "server/llama/tensors.h"

namespace kvkeep {

// Empty if `node` is small, or its rows may depend on each other. Borrows the node's operands.
Operation InSlices(const ggml_tensor* node);

}  // namespace kvkeep
