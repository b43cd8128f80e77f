// kvkeep's replacement for one node of a graph.
#pragma once

#include <functional>

#include "lib/attention/team.h"

namespace kvkeep {

// Every thread of a team calls it. It reads the node's inputs, and writes what the node would to
// `output`, which has the node's strides. It neither allocates nor throws. The next operation may
// start at once, so after its last barrier it touches nothing that threads share.
using Operation = std::function<void(float* output, kernels::Worker worker)>;

}  // namespace kvkeep
