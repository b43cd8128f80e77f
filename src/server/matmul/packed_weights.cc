#include "server/matmul/packed_weights.h"

#include <hwy/base.h>

#include <array>
#include <cstring>

#include "lib/base/check.h"
#include "server/matmul/panel.h"
#include "server/matmul/slab_codec.h"

namespace kvkeep::kernels {
namespace {

template <typename T>
void PackFloatRow(const std::byte* source, int64_t columns, int64_t lane, std::byte* panel) {
  for (int64_t column = 0; column < columns; ++column) {
    std::memcpy(panel + (column * kPanelRows + lane) * sizeof(T), source + column * sizeof(T),
                sizeof(T));
  }
}

template <typename T>
void UnpackFloatRow(const std::byte* panel, int64_t columns, int64_t lane, float* values) {
  const T* elements = reinterpret_cast<const T*>(panel) + lane;
  for (int64_t column = 0; column < columns; ++column) {
    values[column] = hwy::ConvertScalarTo<float>(elements[column * kPanelRows]);
  }
}

struct Codec {
  int64_t unit_columns;
  int64_t unit_bytes;  // Of a whole panel's `unit_columns`.
  void (*pack)(const std::byte* source, int64_t columns, int64_t lane, std::byte* panel);
  void (*unpack)(const std::byte* panel, int64_t columns, int64_t lane, float* values);
};

template <typename T>
constexpr Codec kFloatCodec{1, kPanelRows * sizeof(T), PackFloatRow<T>, UnpackFloatRow<T>};

template <typename Slab>
constexpr Codec kSlabCodec{Slab::kBlocks * kBlockColumns, sizeof(Slab), PackSlabRow<Slab>,
                           UnpackSlabRow<Slab>};

// In the order of WeightFormat.
constexpr std::array kCodecs = {kFloatCodec<float>,           kFloatCodec<hwy::float16_t>,
                                kFloatCodec<hwy::bfloat16_t>, kSlabCodec<Q8Slab>,
                                kSlabCodec<PlainSlab<4>>,     kSlabCodec<PlainSlab<5>>,
                                kSlabCodec<MinimumsSlab<4>>,  kSlabCodec<MinimumsSlab<5>>,
                                kSlabCodec<SixBitSlab>,       kSlabCodec<Fp4Slab>};

Codec CodecOf(WeightFormat format) { return kCodecs.at(static_cast<size_t>(format)); }

}  // namespace

int64_t PanelBytes(const WeightShape& shape) {
  const Codec codec = CodecOf(shape.format);
  KVKEEP_CHECK(shape.columns % codec.unit_columns == 0);
  return shape.columns / codec.unit_columns * codec.unit_bytes;
}

int64_t PackedBytes(const WeightShape& shape) {
  return hwy::RoundUpTo(hwy::DivCeil(shape.rows, kPanelRows) * PanelBytes(shape), 64);
}

PackedWeights PackWeights(const WeightShape& shape, const void* source, int64_t row_stride_bytes,
                          std::byte* destination) {
  const Codec codec = CodecOf(shape.format);
  const int64_t panel_bytes = PanelBytes(shape);
  const int64_t full_bytes = shape.rows / kPanelRows * panel_bytes;
  // Kernels multiply whole panels, so the rows that pad the last must be finite.
  std::memset(destination + full_bytes, 0, PackedBytes(shape) - full_bytes);
  for (int64_t row = 0; row < shape.rows; ++row) {
    codec.pack(static_cast<const std::byte*>(source) + row * row_stride_bytes, shape.columns,
               row % kPanelRows, destination + row / kPanelRows * panel_bytes);
  }
  return {shape, destination};
}

void UnpackRow(const PackedWeights& weights, int64_t row, float* values) {
  KVKEEP_CHECK(row >= 0 && row < weights.shape.rows);
  const std::byte* panel = weights.data + row / kPanelRows * PanelBytes(weights.shape);
  CodecOf(weights.shape.format).unpack(panel, weights.shape.columns, row % kPanelRows, values);
}

}  // namespace kvkeep::kernels
