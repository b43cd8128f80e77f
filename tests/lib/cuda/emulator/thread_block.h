// Runs a kernel's thread blocks one after another, with a fiber for each thread.
//
// A warp runs alone until it reaches __syncthreads, and a lane until it reaches an instruction of
// the whole warp. Odd blocks take warps and lanes in reverse. So a missing barrier gives a wrong
// result every time, and one that only some threads reach aborts.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <deque>
#include <functional>
#include <span>
#include <vector>

namespace kvkeep::cuda::emulator {

void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// The rest is for the running thread.

// Once every lane has called this with the same instruction, that runs, with each one's operands.
using WarpInstruction = void (*)(std::span<void* const, 32> operands);
void RunInWarp(WarpInstruction instruction, void* operands);

std::span<uint4> SharedChunks();

struct AsyncCopy {
  uint4* to;
  const uint4* from;
};

// Its groups of copies that are under way, the oldest first. The last is still open.
std::deque<std::vector<AsyncCopy>>& CopyGroups();

}  // namespace kvkeep::cuda::emulator
