// A tensor on the first GPU, with gaps between its heads and its rows, and its values on the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kvkeep/tensor.h"
#include "lib/cuda/runtime.h"

namespace kvkeep::cuda {

class GpuTensor {
 public:
  // `values` are [row][head][dimension], and are cut down to the type's precision.
  GpuTensor(std::span<const float> values, ElementType type, int64_t heads, int64_t dim,
            cudaStream_t stream = nullptr);

  InputTensor input() const;
  const OutputTensor& output() const { return view_; }

  // Waits for the stream. Fails the check that is running if a gap has been written to.
  std::vector<float> Read() const;

 private:
  int64_t OffsetBytes(int64_t index) const;

  cudaStream_t stream_;
  OutputTensor view_;
  size_t bytes_;
  DeviceBytes memory_;
};

// Gaussian, and the same for the same seed.
std::vector<float> RandomFloats(int64_t count, float deviation, uint32_t seed);

}  // namespace kvkeep::cuda
