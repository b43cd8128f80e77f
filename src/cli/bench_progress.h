// The progress bar of `kvkeep bench`.
#pragma once

#include <functional>

#include "tools/bench/load.h"

namespace kvkeep {

// Draws a bar for each step on standard error, if that is a terminal. The last line is ended when
// the function is destroyed.
std::function<void(const bench::Progress&)> ProgressDisplay(bench::SweepKind sweep);

}  // namespace kvkeep
