#include "check.h"

#include <cstdio>
#include <cstdlib>

namespace kvkeep::cuda {

int failed_expectations = 0;

void Expect(bool holds, const std::string& what, std::source_location where) {
  if (holds) return;
  ++failed_expectations;
  std::printf("%s:%u: expected %s\n", where.file_name(), where.line(), what.c_str());
}

void Require(cudaError_t result, std::source_location where) {
  if (result == cudaSuccess) return;
  std::fprintf(stderr, "%s:%u: %s\n", where.file_name(), where.line(), cudaGetErrorString(result));
  std::abort();
}

void Upload(std::span<const std::byte> from, std::byte* to, cudaStream_t stream) {
  Require(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream));
  Require(cudaStreamSynchronize(stream));
}

std::vector<std::byte> Download(std::span<const std::byte> from, cudaStream_t stream) {
  std::vector<std::byte> bytes(from.size());
  Require(cudaMemcpyAsync(bytes.data(), from.data(), from.size(), cudaMemcpyDeviceToHost, stream));
  Require(cudaStreamSynchronize(stream));
  return bytes;
}

DeviceBytes CopyToDevice(std::span<const std::byte> bytes, cudaStream_t stream) {
  DeviceBytes copy = Gpu::Allocate(std::ssize(bytes));
  Require(copy ? cudaSuccess : cudaErrorMemoryAllocation);
  Upload(bytes, copy.get(), stream);
  return copy;
}

bool SkipsForLackOfGpu() {
  int count = 0;
  int major = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess) {
    Require(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  }
  if (major >= 8) return false;
  std::printf("SKIPPED: no GPU of compute capability 8.0 or later (%s)\n",
              result == cudaSuccess ? "this one is older" : cudaGetErrorString(result));
  return true;
}

}  // namespace kvkeep::cuda
