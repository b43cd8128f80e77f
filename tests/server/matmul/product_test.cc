#include "server/matmul/product.h"

#include <gtest/gtest.h>
#include <hwy/base.h>

#include <cmath>
#include <map>
#include <numeric>
#include <optional>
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
// format the numbers come from UnpackRow, which tests/server/llama holds to ggml's own.
// If `quants` is given, it is each byte of quants.
class Matrix {
 public:
  explicit Matrix(WeightShape shape, std::optional<uint8_t> quants = {})
      : values_(RandomFloats(shape.rows * shape.columns, 1)), memory_(PackedBytes(shape)) {
    const GgufBlock block = BlockOf(shape.format);
    for (size_t i = 0; i < values_.size(); ++i) {
      if (!IsLowBit(shape.format)) {
        values_[i] = Encode(shape.format, i, quants);
      } else if (i % block.columns == 0) {
        PutBlock(block, &values_[i], quants);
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

  // Multiplies the listed tokens of `inputs`. Returns [token][row], with zeros for the others and
  // for rows that are `joined`.
  std::vector<float> Times(const std::vector<float>& inputs, const std::vector<int32_t>& tokens,
                           int32_t threads, std::span<const JoinedOutputs> joined = {}) const {
    const auto [format, rows, columns] = packed_.shape;
    std::vector<float> outputs(inputs.size() / columns * rows);
    const int32_t* gather = tokens.empty() ? nullptr : tokens.data();
    const Product product{packed_,
                          gather ? std::ssize(tokens) : std::ssize(inputs) / columns,
                          {inputs.data(), columns, gather},
                          {outputs.data(), rows, gather},
                          joined};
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

  void PutBlock(const GgufBlock& block, const float* noise, std::optional<uint8_t> quants) {
    for (int64_t at = 0; at < block.bytes; ++at) {
      if (block.halves.empty() && at == 0) {
        Put(static_cast<uint8_t>(123 + 2 * noise[at]));  // MXFP4's exponent.
      } else if (std::ranges::count(block.halves, at) == 0) {
        Put(quants.value_or(static_cast<uint8_t>((noise[at] + 1) * 128)));
      } else {
        Put(hwy::F16FromF32(noise[at++] / block.largest_integer));
      }
    }
  }

  float Encode(WeightFormat format, size_t i, std::optional<uint8_t> quants) {
    const float value = values_[i];
    if (format == WeightFormat::kF32) return Put(value);
    if (format == WeightFormat::kF16) return hwy::F32FromF16(Put(hwy::F16FromF32(value)));
    if (format == WeightFormat::kBF16) return hwy::F32FromBF16(Put(hwy::BF16FromF32(value)));
    if (i % 32 == 0) scale_ = hwy::F32FromF16(Put(hwy::F16FromF32(value / 128)));
    return scale_ *
           Put(static_cast<int8_t>(quants.value_or(static_cast<int>(std::floor(value * 128)))));
  }

  std::vector<float> values_;
  std::vector<std::byte> rows_;
  float scale_ = 0;
  Buffer memory_;
  PackedWeights packed_;
};

constexpr std::vector<int32_t> AllTokens() { return {}; }

// Of a bell curve, and with longer tails for a higher `power`.
std::vector<float> Activations(int64_t count, int power = 1) {
  const std::vector<float> noise = RandomFloats(3 * count, 2);
  std::vector<float> values(count, 1);
  for (int64_t i = 0; i < count; ++i) {
    for (int k = 0; k < power; ++k)
      values[i] *= (noise[3 * i] + noise[3 * i + 1] + noise[3 * i + 2]) / 2;
  }
  return values;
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

// The standard deviation of the error that ggml gives each sum, by rounding activations to bytes
// with a scale for each of the format's blocks.
std::vector<double> GgmlErrors(const Matrix& matrix, const std::vector<float>& inputs) {
  const auto [format, rows, columns] = matrix.packed().shape;
  const int64_t block = BlockOf(format).columns;
  std::vector<double> variances(inputs.size() / columns * rows);
  for (int64_t at = 0; at < std::ssize(inputs); at += block) {
    double step = 0;
    for (int64_t i = 0; i < block; ++i) step = std::max(step, std::abs(inputs[at + i]) / 127.0);
    for (int64_t row = 0; row < rows; ++row) {
      const float* weights = &matrix.Row(row)[at % columns];
      variances[at / columns * rows + row] +=
          std::inner_product(weights, weights + block, weights, 0.0) * step * step / 12;
    }
  }
  for (double& variance : variances) variance = std::sqrt(variance);
  return variances;
}

// For quantised weights, each error may be `each` times GgmlErrors, and their root mean square
// `typical` times.
void ExpectNearReference(const Matrix& matrix, const std::vector<float>& inputs, double each,
                         double typical) {
  const WeightShape shape = matrix.packed().shape;
  const bool quantised = BlockOf(shape.format).columns > 1;
  const std::vector<double> sums = Reference(matrix, inputs);
  const std::vector<double> units = quantised ? GgmlErrors(matrix, inputs) : sums;
  ForEachTarget([&] {
    const std::vector<float> outputs = matrix.Times(inputs, AllTokens(), 2);
    double squares = 0;
    for (size_t i = 0; i < sums.size(); ++i) {
      ASSERT_NEAR(outputs[i], sums[i],
                  quantised ? each * units[i] : 1e-6 * std::sqrt(shape.columns))
          << shape.rows << " by " << shape.columns << ", output " << i;
      if (quantised) squares += std::pow((outputs[i] - sums[i]) / units[i], 2);
    }
    EXPECT_LE(std::sqrt(squares / sums.size()), typical);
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
class QuantisedProductTest : public ProductTest {};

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
      ExpectNearReference(matrix, Activations(tokens * shape.columns), 7, 3);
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
    for (const int32_t count : {1, 2, 3, 4, 5, 9, 17, 70, 300}) {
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

// One token takes four panels at a time, and then two, of which the second may be missing.
TEST_P(ProductTest, JoinedMatricesPutTheSameBitsInTheirOwnPlaces) {
  constexpr int64_t kRows = 5 * kJoinedRows + 7;
  const WeightShape shape = Shape(kRows, 32);
  const Matrix matrix(shape);
  const std::vector<float> all = RandomFloats(7 * shape.columns, 2);
  ForEachTarget([&] {
    const std::vector<float> whole = matrix.Times(all, AllTokens(), 1);
    for (const auto& [tokens, threads] : {std::pair{1, 1}, {1, 2}, {2, 2}, {7, 3}}) {
      std::vector<float> second(tokens * kRows);
      std::vector<float> third(tokens * kRows);
      const JoinedOutputs joined[] = {{kJoinedRows, {&second[kJoinedRows], kRows}},
                                      {3 * kJoinedRows, {&third[3 * kJoinedRows], kRows}}};
      std::vector<float> outputs = matrix.Times({all.begin(), all.begin() + tokens * shape.columns},
                                                AllTokens(), threads, joined);
      for (int64_t i = 0; i < tokens * kRows; ++i) {
        if (i % kRows < kJoinedRows) continue;
        ASSERT_EQ(outputs[i], 0) << i;
        outputs[i] = i % kRows < 3 * kJoinedRows ? second[i] : third[i];
      }
      EXPECT_TRUE(SameBits(outputs, std::vector(whole.begin(), whole.begin() + tokens * kRows)))
          << tokens << " tokens, " << threads << " threads";
    }
  });
}

TEST(ProductPlanTest, FarPairsCoverEachPanelOnce) {
  for (const int32_t threads : {1, 2, 3, 64}) {
    for (int64_t panels = 1; panels < 200; ++panels) {
      const ProductPlan plan({WeightFormat::kQ8_0, panels * kPanelRows, 32}, 2, 1, threads);
      std::vector<int> counts(panels + 1);
      for (int64_t panel = 0; panel < panels; panel += 2) {
        const auto [first, second] = plan.FarPair(panel);
        ASSERT_LT(first, panels);
        ++counts.at(first);
        ++counts.at(second);
      }
      ASSERT_EQ(std::count(counts.begin(), counts.end() - 1, 1), panels) << threads;
    }
  }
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
  ASSERT_EQ(kModelKernelVersion, 3);
  constexpr uint32_t kHashes[] = {4192113615, 1639245730, 2729567076, 4124792258, 3741224472,
                                  1325434431, 3556548521, 3999919780, 1381113242, 2237993858};
  const std::map<WeightFormat, uint32_t> with_vnni = {{WeightFormat::kQ8_0, 1289306925},
                                                      {WeightFormat::kQ4_0, 2731863823},
                                                      {WeightFormat::kQ5_0, 2652816554},
                                                      {WeightFormat::kMxfp4, 1368941298}};
  const WeightShape shape = Shape(37, IsLowBit(GetParam()) ? 768 : 96);
  const Matrix matrix(shape);
  const std::vector<float> inputs = RandomFloats(61 * shape.columns, 2);
  ForEachTarget([&] {
    if (!TargetFusesMultiplyAdd()) return;
    const bool differs = TargetName() == "AVX3_DL" && with_vnni.contains(shape.format);
    EXPECT_EQ(HashBits(matrix.Times(inputs, AllTokens(), 2)),
              differs ? with_vnni.at(shape.format) : kHashes[static_cast<int>(shape.format)]);
  });
}

TEST_P(QuantisedProductTest, RoundingLosesAboutAsMuchAsInGgml) {
  const Matrix matrix(Shape(16, 512));
  ExpectNearReference(matrix, Activations(64 * int64_t{512}), 7, 1.6);
  ExpectNearReference(matrix, Activations(64 * int64_t{512}, 5), 7, 1.1);
}

TEST_P(QuantisedProductTest, AHugeActivationLeavesOtherBlocksTheirPrecision) {
  const Matrix matrix(Shape(16, 512));
  std::vector<float> inputs = Activations(512);
  std::fill_n(inputs.begin(), 256, 0);
  const std::vector<double> sums = Reference(matrix, inputs);
  const std::vector<double> units = GgmlErrors(matrix, inputs);
  std::vector<float> alone(512);
  inputs[0] = alone[0] = 1e4;
  ForEachTarget([&] {
    const std::vector<float> both = matrix.Times(inputs, AllTokens(), 1);
    const std::vector<float> huge = matrix.Times(alone, AllTokens(), 1);
    for (size_t i = 0; i < sums.size(); ++i) EXPECT_NEAR(both[i] - huge[i], sums[i], 7 * units[i]);
  });
}

// With equal quants and activations of one sign, every sum is as large as its scale allows. An
// overflow would cost hundreds of times the error of rounding.
TEST_P(QuantisedProductTest, TheLargestQuantsAndInputsOverflowNothing) {
  const WeightShape shape = Shape(16, 256);
  std::vector<float> inputs = RandomFloats(61 * shape.columns, 2);
  for (int64_t i = 0; i < std::ssize(inputs); ++i) {
    const int64_t token = i / shape.columns;
    const auto power = static_cast<float>(token / 2 % 5 * 2);
    inputs[i] = std::pow(std::abs(inputs[i]), power) * (token % 2 == 0 ? 1.0F : -1.0F);
  }
  for (const uint8_t quants : {0x00, 0x77, 0x7F, 0x80, 0xFF}) {
    const Matrix matrix(shape, quants);
    if (matrix.Row(0)[0] != 0) ExpectNearReference(matrix, inputs, 150, 50);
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
INSTANTIATE_TEST_SUITE_P(WideFormats, QuantisedProductTest, testing::Values(WeightFormat::kQ8_0));
INSTANTIATE_TEST_SUITE_P(LowBitFormats, QuantisedProductTest, testing::ValuesIn(kLowBitFormats));

}  // namespace
}  // namespace kvkeep::kernels
