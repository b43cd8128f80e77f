#include "gpu_tensor.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

#include "check.h"

namespace kvkeep::cuda {
namespace {

constexpr std::byte kGap{0xff};  // NaN in every type.

}  // namespace

GpuTensor::GpuTensor(std::span<const float> values, ElementType type, int64_t heads, int64_t dim,
                     cudaStream_t stream)
    : stream_(stream),
      view_{.type = type,
            .rows = std::ssize(values) / heads / dim,
            .heads = heads,
            .dim = dim,
            .row_stride = heads * (dim + 1) + 2,
            .head_stride = dim + 1,
            .location = {Location::Kind::kCuda, 0}},
      bytes_(view_.rows * view_.row_stride * ElementBytes(type)) {
  std::vector<std::byte> bytes(bytes_, kGap);
  for (size_t i = 0; i < values.size(); ++i) {
    auto bits = std::bit_cast<uint32_t>(values[i]);
    if (type == ElementType::kBFloat16) bits >>= 16;
    if (type == ElementType::kFloat16) bits = std::bit_cast<uint16_t>(_Float16(values[i]));
    std::memcpy(&bytes[OffsetBytes(i)], &bits, ElementBytes(type));
  }
  memory_ = CopyToDevice(bytes, stream);
  view_.data = memory_.get();
  Require(cudaGetDevice(&view_.location.index));
}

InputTensor GpuTensor::input() const {
  return {view_.data, view_.type,       view_.rows,        view_.heads,
          view_.dim,  view_.row_stride, view_.head_stride, view_.location};
}

std::vector<float> GpuTensor::Read() const {
  std::vector<std::byte> bytes = Download({memory_.get(), bytes_}, stream_);
  std::vector<float> values(view_.rows * view_.heads * view_.dim);
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[OffsetBytes(i)], ElementBytes(view_.type));
    std::fill_n(&bytes[OffsetBytes(i)], ElementBytes(view_.type), kGap);
    values[i] = view_.type == ElementType::kFloat16
                    ? static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits)))
                    : std::bit_cast<float>(view_.type == ElementType::kFloat32 ? bits : bits << 16);
  }
  Expect(std::ranges::count(bytes, kGap) == std::ssize(bytes), "nothing written between heads");
  return values;
}

int64_t GpuTensor::OffsetBytes(int64_t index) const {
  const int64_t vector = index / view_.dim;
  return (vector / view_.heads * view_.row_stride + vector % view_.heads * view_.head_stride +
          index % view_.dim) *
         ElementBytes(view_.type);
}

std::vector<float> RandomFloats(int64_t count, float deviation, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

}  // namespace kvkeep::cuda
