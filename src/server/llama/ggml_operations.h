// The nodes for which kvkeep has no kernel. ggml computes them, but never on threads of its own,
// which would wait for each other. A large node is cut into slices of whole rows for the team's
// threads, which gives the bits of the whole node.
#pragma once

#include <ggml.h>

#include "server/llama/operation.h"

namespace kvkeep {

Operation OnGgml(const ggml_tensor* node);

}  // namespace kvkeep
