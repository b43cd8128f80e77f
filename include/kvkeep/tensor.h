// Views of an engine's own keys, values, queries and outputs. Plain values that own nothing; they
// need only the standard library.
#pragma once

#include <cstdint>

namespace kvkeep {

// Whose memory something lies in.
struct Location {
  enum class Kind { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int32_t index = 0;  // Of the GPU.

  bool operator==(const Location&) const = default;
};

enum class ElementType { kFloat32, kFloat16, kBFloat16 };

constexpr int64_t ElementBytes(ElementType type) { return type == ElementType::kFloat32 ? 4 : 2; }

// [row][head][dimension], with one row for each token of a step. Strides count elements, and a
// head's dimensions are contiguous.
template <typename Void>
struct BasicTensor {
  Void* data = nullptr;
  ElementType type = ElementType::kFloat32;
  int64_t rows = 0;
  int64_t heads = 0;
  int64_t dim = 0;
  int64_t row_stride = heads * dim;
  int64_t head_stride = dim;
  Location location;
};

using InputTensor = BasicTensor<const void>;
using OutputTensor = BasicTensor<void>;

}  // namespace kvkeep
