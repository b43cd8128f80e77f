// What the kernels should give, worked out plainly on the host. Tensors are [position][head][dim],
// of one sequence.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "lib/cuda/kernels.h"

namespace kvkeep::cuda {

using HostPages = std::vector<std::vector<std::byte>>;

// Stores keys or values with the shared codecs, and returns what the stored bytes stand for.
std::vector<float> StoreOnHost(const kernels::PagedLayer& layer, kernels::KvSide side,
                               std::vector<float> vectors, HostPages& pages);

struct ReferenceInputs {
  std::span<const float> queries;
  std::span<const float> keys;
  std::span<const float> values;  // The keys again, if `value_in_key`.
  std::span<const float> sinks;
  std::span<std::byte* const> pages;  // Only for their holes.
};

// One query's output, in float64.
std::vector<double> AttendOnHost(const Attention& attention, const ReferenceInputs& inputs,
                                 int32_t position, int32_t head);

// The norm of the difference, over that of `expected`. Infinite if anything is NaN.
template <typename T>
double RelativeError(std::span<const float> actual, const std::vector<T>& expected) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(double{actual[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  return std::isnan(error) ? HUGE_VAL : std::sqrt(error / norm);
}

}  // namespace kvkeep::cuda
