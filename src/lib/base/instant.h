// A moment on the steady clock. Code that must be simulated takes it as an argument.
#pragma once

#include <chrono>

namespace kvkeep {

using Instant = std::chrono::steady_clock::time_point;
using Seconds = std::chrono::duration<double>;

}  // namespace kvkeep
