// What decides the kernels' bits, for the fingerprint in every block's key. Thread-safe.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace kvkeep::kernels {

// Raise this with any change to the output bits of appending or attention, or to a page's layout.
inline constexpr int32_t kKernelVersion = 2;
// And this for products and rows.h. An engine that brings its own keeps its blocks then.
inline constexpr int32_t kModelKernelVersion = 3;

// The instruction set that the kernels run on here, such as "AVX2".
std::string_view TargetName();

// Those that this build and CPU can run, the best first.
std::vector<std::string_view> TargetNames();

// Runs the kernels on one of TargetNames() from now on. No kernel may be running.
void UseTarget(std::string_view name);

}  // namespace kvkeep::kernels
