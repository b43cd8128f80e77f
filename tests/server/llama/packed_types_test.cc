// kvkeep's reading of GGUF's quantised rows, against ggml's.
#include <ggml.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "lib/memory/buffer.h"
#include "server/matmul/packed_weights.h"

namespace kvkeep {
namespace {

TEST(PackedTypesTest, UnpackingGivesWhatGgmlDequantises) {
  using enum kernels::WeightFormat;
  constexpr int64_t kRows = 19;
  constexpr int64_t kColumns = 512;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<float> values(kRows * kColumns);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
  for (const auto& [type, format] : {std::pair{GGML_TYPE_Q8_0, kQ8_0},
                                     {GGML_TYPE_Q4_0, kQ4_0},
                                     {GGML_TYPE_Q5_0, kQ5_0},
                                     {GGML_TYPE_MXFP4, kMxfp4},
                                     {GGML_TYPE_Q4_K, kQ4_K},
                                     {GGML_TYPE_Q5_K, kQ5_K},
                                     {GGML_TYPE_Q6_K, kQ6_K}}) {
    const size_t row_bytes = ggml_row_size(type, kColumns);
    std::vector<std::byte> rows(kRows * row_bytes);
    ggml_quantize_chunk(type, values.data(), rows.data(), 0, kRows, kColumns, nullptr);
    const kernels::WeightShape shape{format, kRows, kColumns};
    const kernels::Buffer memory(PackedBytes(shape));
    const auto packed = PackWeights(shape, rows.data(), row_bytes, memory.bytes().data());
    for (int64_t row = 0; row < kRows; ++row) {
      std::vector<float> expected(kColumns);
      std::vector<float> actual(kColumns);
      ggml_get_type_traits(type)->to_float(&rows[row * row_bytes], expected.data(), kColumns);
      UnpackRow(packed, row, actual.data());
      ASSERT_EQ(actual, expected) << ggml_type_name(type) << ", row " << row;
    }
  }
}

}  // namespace
}  // namespace kvkeep
