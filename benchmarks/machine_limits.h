// Loops that do nothing but read memory, or multiply and add, on the instruction set that the
// kernels use. Each runs on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kvkeep::kernels {

// Reads `bytes`, a multiple of 4 KiB, and returns something that depends on all of them.
uint32_t ReadAll(std::span<const std::byte> bytes);

// Does `rounds` rounds of independent multiply-adds, and returns how many operations that was.
int64_t SpinMultiplyAdds(int64_t rounds);

}  // namespace kvkeep::kernels
