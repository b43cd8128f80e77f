// What decides the kernels' bits, for the fingerprint in every block's key. Thread-safe.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace kvkeep::kernels {

// Raise this with any change to a kernel's output bits or to the layout of a page.
inline constexpr int32_t kKernelVersion = 1;
// Or this, if only products of 4-, 5- and 6-bit weights change. It counts for models that have any.
inline constexpr int32_t kLowBitProductVersion = 1;

// The instruction set that the kernels run on here, such as "AVX2".
std::string_view TargetName();

// Those that this build and CPU can run, the best first.
std::vector<std::string_view> TargetNames();

// Runs the kernels on one of TargetNames() from now on. No kernel may be running.
void UseTarget(std::string_view name);

}  // namespace kvkeep::kernels
