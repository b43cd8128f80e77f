#include "lib/paged/float_rows.h"

#include <bit>
#include <cmath>
#include <cstdint>

#include "lib/base/float16.h"

namespace kvkeep {
namespace {

float Widen(uint16_t bits, ElementType type) {
  if (type == ElementType::kFloat16) return static_cast<float>(std::bit_cast<Float16>(bits));
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// To the nearest, and a tie to the even one.
uint16_t Narrow(float value, ElementType type) {
  if (type == ElementType::kFloat16) return std::bit_cast<uint16_t>(static_cast<Float16>(value));
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

// Calls `visit` with each element's offset in the tensor, and its index in a dense copy.
template <typename Void, typename Visit>
void ForEachElement(const BasicTensor<Void>& tensor, const Visit& visit) {
  int64_t index = 0;
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t head = 0; head < tensor.heads; ++head) {
      const int64_t start = row * tensor.row_stride + head * tensor.head_stride;
      for (int64_t i = 0; i < tensor.dim; ++i) visit(start + i, index++);
    }
  }
}

}  // namespace

kernels::HeadsView<const float> ReadAsFloats(const InputTensor& tensor,
                                             std::vector<float>& buffer) {
  if (tensor.type == ElementType::kFloat32) {
    return {static_cast<const float*>(tensor.data), tensor.row_stride, tensor.head_stride};
  }
  buffer.resize(tensor.rows * tensor.heads * tensor.dim);
  const auto* elements = static_cast<const uint16_t*>(tensor.data);
  ForEachElement(tensor, [&](int64_t offset, int64_t index) {
    buffer[index] = Widen(elements[offset], tensor.type);
  });
  return {buffer.data(), tensor.heads * tensor.dim, tensor.dim};
}

kernels::HeadsView<float> FloatsFor(const OutputTensor& tensor, std::vector<float>& buffer) {
  if (tensor.type == ElementType::kFloat32) {
    return {static_cast<float*>(tensor.data), tensor.row_stride, tensor.head_stride};
  }
  buffer.resize(tensor.rows * tensor.heads * tensor.dim);
  return {buffer.data(), tensor.heads * tensor.dim, tensor.dim};
}

void RoundInto(const OutputTensor& tensor, const std::vector<float>& buffer) {
  if (tensor.type == ElementType::kFloat32) return;
  auto* elements = static_cast<uint16_t*>(tensor.data);
  ForEachElement(tensor, [&](int64_t offset, int64_t index) {
    elements[offset] = Narrow(buffer[index], tensor.type);
  });
}

}  // namespace kvkeep
