#include "server/matmul/product.h"

#include <gtest/gtest.h>
#include <hwy/base.h>

#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include "lib/attention/support.h"
#include "lib/memory/buffer.h"
#include "lib/team/team.h"
#include "server/matmul/panel.h"
#include "server/matmul/product_plan.h"

namespace kvkeep::kernels {
namespace {

struct GgufBlock {
  int64_t columns = 1;
  int64_t bytes = 0;
  std::vector<int64_t> halves;  // Where its 16-bit floats are.
  float largest_integer = 0;    // That one of those multiplies.
};

GgufBlock BlockOf(WeightFormat format) {
  using enum WeightFormat;
  const std::map<WeightFormat, GgufBlock> blocks = {{kQ8_0, {.columns = 32}},
                                                    {kQ4_0, {32, 18, {0}, 8}},
                                                    {kMxfp4, {32, 17}},
                                                    {kQ5_0, {32, 22, {0}, 16}},
                                                    {kQ4_K, {256, 144, {0, 2}, 63 * 15}},
                                                    {kQ5_K, {256, 176, {0, 2}, 63 * 31}},
                                                    {kQ6_K, {256, 210, {208}, 128 * 32}}};
  return blocks.contains(format) ? blocks.at(format) : GgufBlock();
}

// Random weights: as GGUF rows, as the numbers that those stand for, and packed. For a low-bit
// format the numbers come from UnpackRow, which tests/server/llama holds to ggml's own, and
// `set_bits` are set in each byte of quants.
class Matrix {
 public:
  explicit Matrix(WeightShape shape, uint8_t set_bits = 0)
      : values_(RandomFloats(shape.rows * shape.columns, 1)), memory_(PackedBytes(shape)) {
    const GgufBlock block = BlockOf(shape.format);
    for (size_t i = 0; i < values_.size(); ++i) {
      if (!IsLowBit(shape.format)) {
        values_[i] = Encode(shape.format, i);
      } else if (i % block.columns == 0) {
        PutBlock(block, &values_[i], set_bits);
      }
      if ((i + 1) % shape.columns == 0) Put<char>(0);  // Rows may be strided and unaligned.
    }
    Poison(memory_.bytes());
    packed_ = PackWeights(shape, rows_.data(), rows_.size() / shape.rows, memory_.bytes().data());
    for (int64_t row = 0; row < shape.rows && IsLowBit(shape.format); ++row) {
      UnpackRow(packed_, row, &values_[row * shape.columns]);
    }
  }

  const PackedWeights& packed() const { return packed_; }
  std::span<const float> Row(int64_t row) const {
    return std::span(values_).subspan(row * packed_.shape.columns, packed_.shape.columns);
  }

  // Multiplies the listed tokens of `inputs`. Returns [token][row], with zeros for the others.
  std::vector<float> Times(const std::vector<float>& inputs, const std::vector<int32_t>& tokens,
                           int32_t threads) const {
    const auto [format, rows, columns] = packed_.shape;
    std::vector<float> outputs(inputs.size() / columns * rows);
    const int32_t* gather = tokens.empty() ? nullptr : tokens.data();
    const Product product{packed_,
                          gather ? std::ssize(tokens) : std::ssize(inputs) / columns,
                          {inputs.data(), columns, gather},
                          {outputs.data(), rows, gather}};
    const Buffer scratch(ProductScratchBytes(columns, threads));
    Poison(scratch.bytes());
    Team team(threads);
    Multiply(product, scratch.bytes(), team);
    return outputs;
  }

 private:
  template <typename T>
  T Put(T value) {
    const auto bytes = std::as_bytes(std::span(&value, 1));
    rows_.insert(rows_.end(), bytes.begin(), bytes.end());
    return value;
  }

  void PutBlock(const GgufBlock& block, const float* noise, uint8_t set_bits) {
    for (int64_t at = 0; at < block.bytes; ++at) {
      if (block.halves.empty() && at == 0) {
        Put(static_cast<uint8_t>(123 + 2 * noise[at]));  // MXFP4's exponent.
      } else if (std::ranges::count(block.halves, at) == 0) {
        Put(static_cast<uint8_t>(static_cast<int>((noise[at] + 1) * 128) | set_bits));
      } else {
        Put(hwy::F16FromF32(noise[at++] / block.largest_integer));
      }
    }
  }

  float Encode(WeightFormat format, size_t i) {
    const float value = values_[i];
    if (format == WeightFormat::kF32) return Put(value);
    if (format == WeightFormat::kF16) return hwy::F32FromF16(Put(hwy::F16FromF32(value)));
    if (format == WeightFormat::kBF16) return hwy::F32FromBF16(Put(hwy::BF16FromF32(value)));
    if (i % 32 == 0) scale_ = hwy::F32FromF16(Put(hwy::F16FromF32(value / 128)));
    return scale_ * Put(static_cast<int8_t>(std::floor(value * 128)));
  }

  std::vector<float> values_;
  std::vector<std::byte> rows_;
  float scale_ = 0;
  Buffer memory_;
  PackedWeights packed_;
};

constexpr std::vector<int32_t> AllTokens() { return {}; }

std::vector<float> RoundedToBytes(std::vector<float> inputs) {
  for (std::span<float> left = inputs; !left.empty(); left = left.subspan(32)) {
    float largest = 0;
    for (const float value : left.first(32)) largest = std::max(largest, std::abs(value));
    for (float& value : left.first(32)) value = std::rint(value * (127 / largest)) * largest / 127;
  }
  return inputs;
}

// The sums in double precision, [token][row].
std::vector<double> Reference(const Matrix& matrix, const std::vector<float>& inputs) {
  const WeightShape shape = matrix.packed().shape;
  std::vector<double> sums(inputs.size() / shape.columns * shape.rows);
  for (size_t i = 0; i < sums.size(); ++i) {
    const float* row = matrix.Row(i % shape.rows).data();
    sums[i] =
        std::inner_product(row, row + shape.columns, &inputs[i / shape.rows * shape.columns], 0.0);
  }
  return sums;
}

bool RoundsToBytes(WeightFormat format) {
  return IsLowBit(format) || (format == WeightFormat::kQ8_0 && TargetName() == "AVX3_DL");
}

void ExpectNearReference(const Matrix& matrix, const std::vector<float>& inputs) {
  const WeightShape shape = matrix.packed().shape;
  std::map<bool, std::vector<double>> references;
  ForEachTarget([&] {
    const bool bytes = RoundsToBytes(shape.format);
    std::vector<double>& sums = references[bytes];
    if (sums.empty()) sums = Reference(matrix, bytes ? RoundedToBytes(inputs) : inputs);
    const double tolerance =
        (shape.format == WeightFormat::kQ8_0 && !bytes ? 2e-5 : 1e-6) * std::sqrt(shape.columns);
    const std::vector<float> outputs = matrix.Times(inputs, AllTokens(), 2);
    for (size_t i = 0; i < sums.size(); ++i) {
      ASSERT_NEAR(outputs[i], sums[i], std::max(tolerance, 1e-6 * std::abs(sums[i])))
          << shape.rows << " by " << shape.columns << ", output " << i;
    }
  });
}

class ProductTest : public testing::TestWithParam<WeightFormat> {
 protected:
  // The nearest that the format allows.
  static WeightShape Shape(int64_t rows, int64_t columns) {
    return {GetParam(), rows,
            static_cast<int64_t>(hwy::RoundUpTo(columns, BlockOf(GetParam()).columns))};
  }
};

class WideProductTest : public ProductTest {};
class LowBitProductTest : public ProductTest {};

TEST_P(WideProductTest, UnpackingGivesTheOriginalRows) {
  const Matrix matrix(Shape(35, 67));
  std::vector<float> row(matrix.packed().shape.columns);
  for (int64_t i = 0; i < 35; ++i) {
    UnpackRow(matrix.packed(), i, row.data());
    EXPECT_TRUE(SameBits(row, matrix.Row(i))) << i;
  }
}

TEST_P(ProductTest, MatchesTheReference) {
  for (const WeightShape shape : {Shape(1, 1), Shape(16, 64), Shape(35, 259)}) {
    const Matrix matrix(shape);
    for (const int64_t tokens : {1, 2, 3, 4, 5, 23, 59}) {
      const std::vector<float> inputs = RandomFloats(tokens * shape.columns, 2);
      ExpectNearReference(matrix, inputs);
    }
  }
}

TEST_P(ProductTest, BitsDoNotDependOnOtherTokensOrThreads) {
  constexpr int32_t kTokens = 541;
  const WeightShape shape = Shape(83, 97);
  const Matrix matrix(shape);
  const std::vector<float> inputs = RandomFloats(kTokens * shape.columns, 2);
  ForEachTarget([&] {
    const std::vector<float> whole = matrix.Times(inputs, AllTokens(), 1);
    EXPECT_TRUE(SameBits(matrix.Times(inputs, AllTokens(), 9), whole));
    for (const int32_t count : {1, 2, 4, 5, 17, 70, 300}) {
      std::vector<int32_t> tokens;
      std::vector<float> expected(whole.size());
      for (int32_t i = 1; i <= count; ++i) {
        const int32_t token = tokens.emplace_back(i * 101 % kTokens);
        std::copy_n(&whole[token * shape.rows], shape.rows, &expected[token * shape.rows]);
      }
      EXPECT_TRUE(SameBits(matrix.Times(inputs, tokens, 1 + count % 4), expected)) << count;
    }
  });
}

TEST(ProductPlanTest, GivesEachOf64ThreadsATask) {
  for (const int64_t tokens : {1, 16, 512}) {
    EXPECT_GE(ProductPlan({WeightFormat::kQ4_K, 2048, 2048}, kMaxStripPanels, tokens, 64).tasks(),
              64);
  }
  // A narrow matrix has too few panels, so its tokens are divided.
  EXPECT_GE(ProductPlan({WeightFormat::kQ8_0, 192, 576}, kMaxStripPanels, 512, 64).tasks(), 64);
}

TEST_P(ProductTest, ZerosGiveZeroAndANanSpoilsOnlyItsOwnToken) {
  const Matrix matrix(Shape(1, 256));
  std::vector<float> inputs(512);
  inputs[262] = NAN;
  ForEachTarget([&] {
    const std::vector<float> outputs = matrix.Times(inputs, AllTokens(), 1);
    EXPECT_EQ(outputs[0], 0);
    EXPECT_TRUE(std::isnan(outputs[1]));
  });
}

// New hashes need a new kModelKernelVersion.
TEST_P(ProductTest, EveryFusedInstructionSetGivesTheRecordedBits) {
  ASSERT_EQ(kModelKernelVersion, 2);
  constexpr uint32_t kHashes[] = {4192113615, 1639245730, 2729567076, 1449217110, 206539147,
                                  4117192908, 3617333151, 1515411093, 1100185687, 338268204};
  constexpr uint32_t kQ8OnBytes = 3798078223;
  const WeightShape shape = Shape(37, IsLowBit(GetParam()) ? 512 : 96);
  const Matrix matrix(shape);
  const std::vector<float> inputs = RandomFloats(61 * shape.columns, 2);
  ForEachTarget([&] {
    if (!TargetFusesMultiplyAdd()) return;
    const bool q8_on_bytes = RoundsToBytes(shape.format) && !IsLowBit(shape.format);
    EXPECT_EQ(HashBits(matrix.Times(inputs, AllTokens(), 2)),
              q8_on_bytes ? kQ8OnBytes : kHashes[static_cast<int>(shape.format)]);
  });
}

TEST_P(LowBitProductTest, TheLargestQuantsAndInputsOverflowNothing) {
  const Matrix matrix(Shape(16, 32), /*set_bits=*/GetParam() == WeightFormat::kMxfp4 ? 0x77 : 0xFF);
  for (const float input : {1.0F, -1.0F}) {
    for (const int64_t tokens : {1, 13}) {
      const std::vector<float> inputs(tokens * matrix.packed().shape.columns, input);
      ExpectNearReference(matrix, inputs);
    }
  }
}

constexpr WeightFormat kWideFormats[] = {WeightFormat::kF32, WeightFormat::kF16,
                                         WeightFormat::kBF16, WeightFormat::kQ8_0};
constexpr WeightFormat kLowBitFormats[] = {WeightFormat::kQ4_0, WeightFormat::kQ5_0,
                                           WeightFormat::kQ4_K, WeightFormat::kQ5_K,
                                           WeightFormat::kQ6_K, WeightFormat::kMxfp4};

INSTANTIATE_TEST_SUITE_P(WideFormats, ProductTest, testing::ValuesIn(kWideFormats));
INSTANTIATE_TEST_SUITE_P(LowBitFormats, ProductTest, testing::ValuesIn(kLowBitFormats));
INSTANTIATE_TEST_SUITE_P(, WideProductTest, testing::ValuesIn(kWideFormats));
INSTANTIATE_TEST_SUITE_P(, LowBitProductTest, testing::ValuesIn(kLowBitFormats));

}  // namespace
}  // namespace kvkeep::kernels
