// The little that the CUDA checks need of a test framework. They must build on a machine that has a
// GPU and no GoogleTest. The same checks run on a GPU and on the emulator.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <functional>
#include <source_location>
#include <span>
#include <string>
#include <vector>

#include "lib/cuda/runtime.h"

namespace kvkeep::cuda {

struct Check {
  std::string name;
  std::function<void()> run;
  bool large = false;  // Too slow to emulate, or to run under compute-sanitizer.
};

std::vector<Check> ArenaChecks();
std::vector<Check> KernelChecks();

// The exit status that CTest is told means a skip. SkipsForLackOfGpu prints the reason.
inline constexpr int kSkipped = 77;
bool SkipsForLackOfGpu();

extern int failed_expectations;

// Fails the check that is running, and goes on.
void Expect(bool holds, const std::string& what,
            std::source_location where = std::source_location::current());

// Aborts on failure.
void Require(cudaError_t result, std::source_location where = std::source_location::current());

// Both wait for the stream.
void Upload(std::span<const std::byte> from, std::byte* to, cudaStream_t stream);
std::vector<std::byte> Download(std::span<const std::byte> from, cudaStream_t stream);

DeviceBytes CopyToDevice(std::span<const std::byte> bytes, cudaStream_t stream);

}  // namespace kvkeep::cuda
