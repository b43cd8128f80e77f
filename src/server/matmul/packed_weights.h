// A weight matrix rearranged for products. `PackedWeights` is a view of memory that the caller
// owns: put all of a model's matrices in one `Buffer`, so that small ones share huge pages.
// Packing loses nothing. All functions are thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvkeep::kernels {

// Row formats, as GGUF stores them.
// NOLINTNEXTLINE(readability-identifier-naming): GGUF's names.
enum class WeightFormat { kF32, kF16, kBF16, kQ8_0, kQ4_0, kQ5_0, kQ4_K, kQ5_K, kQ6_K, kMxfp4 };

// Whether it has under 8 bits a weight.
constexpr bool IsLowBit(WeightFormat format) { return format >= WeightFormat::kQ4_0; }

struct WeightShape {
  WeightFormat format = WeightFormat::kF32;
  int64_t rows = 0;     // Outputs.
  int64_t columns = 0;  // Inputs. Whole blocks of the format: of 32, or of 256 for a K-quant.
};

struct PackedWeights {
  WeightShape shape;
  const std::byte* data = nullptr;
};

// The original's size with `rows` rounded up to 16, and then to a multiple of 64 bytes. Q4_K and
// Q5_K take 4 more bytes for each 256 weights.
int64_t PackedBytes(const WeightShape& shape);

// Fills PackedBytes(shape) bytes at `destination`, which is 64-byte aligned.
PackedWeights PackWeights(const WeightShape& shape, const void* source, int64_t row_stride_bytes,
                          std::byte* destination);

// Writes the `columns` values of one row, exactly as dequantising the original gives them.
void UnpackRow(const PackedWeights& weights, int64_t row, float* values);

}  // namespace kvkeep::kernels
