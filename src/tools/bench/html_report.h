// Runs as one page of charts. Runs with no sweep share charts, and so do sweeps over one setting.
#pragma once

#include <span>
#include <string>

#include "tools/bench/run.h"

namespace kvkeep::bench {

std::string RenderHtml(std::span<const Run> runs);

}  // namespace kvkeep::bench
