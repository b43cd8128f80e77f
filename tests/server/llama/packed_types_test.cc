// kvkeep's reading of GGUF's quantised rows: against ggml's, and when matrices are joined.
#include <ggml.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "lib/memory/buffer.h"
#include "lib/team/team.h"
#include "server/llama/products.h"
#include "server/llama/weight_store.h"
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

// 32 rows of MXFP4 fill whole cache lines with 64 columns, and are followed by padding with 96.
TEST(PackedTypesTest, JoiningMatricesChangesNoOutputWhetherOrNotTheyArePadded) {
  constexpr int64_t kRows = 32;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto noise = [&] { return std::normal_distribution<float>()(random); };
  for (const int64_t columns : {64, 96}) {
    const std::unique_ptr<ggml_context, decltype(&ggml_free)> context(
        ggml_init({.mem_size = 1 << 20}), ggml_free);
    ggml_tensor* input = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, columns);
    std::generate_n(RowAt<float>(input, 0), columns, noise);
    GraphInfo graph;
    std::array<const ggml_tensor*, 2> nodes{};
    for (const ggml_tensor*& node : nodes) {
      std::vector<float> values(kRows * columns);
      std::ranges::generate(values, noise);
      ggml_tensor* matrix = ggml_new_tensor_2d(context.get(), GGML_TYPE_MXFP4, columns, kRows);
      ggml_quantize_chunk(matrix->type, values.data(), matrix->data, 0, kRows, columns, nullptr);
      graph.matrices.push_back(matrix);
      graph.readers[matrix->data] = 1;
      node = ggml_mul_mat(context.get(), matrix, input);
    }
    WeightStore weights(graph);
    weights.PackRest();
    Products products(weights, 1);
    if (!products.Join(nodes)) {
      EXPECT_EQ(columns, 96);
      continue;
    }
    kernels::Team team(1);
    products.PrepareJoined(nodes)(RowAt<float>(nodes[0], 0), team);
    for (const ggml_tensor* node : nodes) {
      std::vector<float> alone(kRows);
      products.PrepareJoined({&node, 1})(alone.data(), team);
      EXPECT_TRUE(std::ranges::equal(alone, std::span(RowAt<float>(node, 0), kRows))) << columns;
    }
  }
}

}  // namespace
}  // namespace kvkeep
