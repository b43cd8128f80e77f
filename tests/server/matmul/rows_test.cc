#include "server/matmul/rows.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <vector>

#include "lib/attention/support.h"

namespace kvkeep::kernels {
namespace {

// Three random rows, of which the first is also overwritten in place.
struct RowInputs {
  const float* a;
  const float* b;
  const float* c;
  int64_t size;
};

using RowKernel = std::function<void(RowInputs, float* output)>;
using RowReference = std::function<double(RowInputs, int64_t index)>;

void ExpectRows(const RowKernel& kernel, const RowReference& reference, uint32_t hash) {
  ASSERT_EQ(kModelKernelVersion, 3) << "new hashes need a new version";
  constexpr float kPastTheEnd = 7;
  ForEachTarget([&] {
    std::vector<float> all;
    for (const int64_t size : {2, 14, 16, 34, 64, 170}) {
      std::vector<float> a = RandomFloats(size, 1);
      for (float& value : a) value *= 8;
      const std::vector<float> b = RandomFloats(size, 2);
      const std::vector<float> c = RandomFloats(size, 3);
      const RowInputs inputs{a.data(), b.data(), c.data(), size};
      std::vector<float> output(size + 1, kPastTheEnd);
      kernel(inputs, output.data());
      ASSERT_EQ(output.back(), kPastTheEnd);
      output.pop_back();
      for (int64_t i = 0; i < size; ++i) {
        ASSERT_NEAR(output[i], reference(inputs, i), 4e-6) << i << " of " << size;
      }
      kernel(inputs, a.data());
      EXPECT_TRUE(SameBits(a, output)) << size;
      all.insert(all.end(), output.begin(), output.end());
    }
    if (!TargetFusesMultiplyAdd()) return;
    EXPECT_EQ(HashBits(all), hash);
  });
}

TEST(RowsTest, Add) {
  ExpectRows([](RowInputs in, float* to) { AddRows(in.a, in.b, in.size, to); },
             [](RowInputs in, int64_t i) { return double{in.a[i]} + in.b[i]; }, 1836992922);
}

TEST(RowsTest, Multiply) {
  ExpectRows([](RowInputs in, float* to) { MultiplyRows(in.a, in.b, in.size, to); },
             [](RowInputs in, int64_t i) { return double{in.a[i]} * in.b[i]; }, 389015724);
}

TEST(RowsTest, Scale) {
  ExpectRows([](RowInputs in, float* to) { ScaleRow(in.a, 0.3F, in.size, to); },
             [](RowInputs in, int64_t i) { return in.a[i] * 0.3; }, 3704097286);
}

TEST(RowsTest, Activations) {
  const auto expect = [](Activation activation, double (*plain)(double), uint32_t hash) {
    ExpectRows([=](RowInputs in, float* to) { Activate(activation, in.a, in.size, to); },
               [=](RowInputs in, int64_t i) { return plain(in.a[i]); }, hash);
    ForEachTarget([&] {
      std::vector<float> values = {1e30F, -1e30F, NAN, -NAN};
      Activate(activation, values.data(), std::ssize(values), values.data());
      EXPECT_EQ(values[0], activation == Activation::kSigmoid ? 1 : 1e30F);
      EXPECT_EQ(values[1], 0);
      EXPECT_TRUE(std::isnan(values[2]) && std::isnan(values[3]));
    });
  };
  expect(Activation::kSilu, [](double x) { return x / (1 + std::exp(-x)); }, 1104293941);
  expect(Activation::kSigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }, 3450487607);
  expect(Activation::kSoftplus, [](double x) { return std::log1p(std::exp(x)); }, 1539382860);
  expect(Activation::kRelu, [](double x) { return std::max(x, 0.0); }, 3573093546);
}

TEST(RowsTest, SwiGlu) {
  ExpectRows(
      [](RowInputs in, float* to) { SwiGlu(in.a, in.b, in.size, to); },
      [](RowInputs in, int64_t i) { return in.a[i] / (1 + std::exp(-double{in.a[i]})) * in.b[i]; },
      3493314106);
}

TEST(RowsTest, SwiGluOfHugeGatesIsFiniteAndKeepsANan) {
  const std::vector<float> gate = {1e30F, -1e3F, -1e30F, NAN};
  const std::vector<float> up(gate.size(), 2);
  ForEachTarget([&] {
    std::vector<float> output(gate.size());
    SwiGlu(gate.data(), up.data(), std::ssize(gate), output.data());
    EXPECT_EQ(output[0], 2e30F);
    EXPECT_NEAR(output[1], 0, 1e-20);
    EXPECT_NEAR(output[2], 0, 1e-6);
    EXPECT_TRUE(std::isnan(output[3]));
  });
}

double PlainSquares(RowInputs in) {
  double squares = 0;
  for (int64_t i = 0; i < in.size; ++i) squares += double{in.a[i]} * in.a[i];
  return squares;
}

TEST(RowsTest, RmsNorm) {
  ExpectRows([](RowInputs in, float* to) { RmsNorm(in.a, in.size, 0.5F, to); },
             [](RowInputs in, int64_t i) {
               return in.a[i] / std::sqrt(PlainSquares(in) / static_cast<double>(in.size) + 0.5);
             },
             588037161);
}

// Only the short rows have a norm below this epsilon.
TEST(RowsTest, L2Norm) {
  ExpectRows(
      [](RowInputs in, float* to) { L2Norm(in.a, in.size, 25, to); },
      [](RowInputs in, int64_t i) { return in.a[i] / std::max(std::sqrt(PlainSquares(in)), 25.0); },
      2371211161);
}

TEST(RowsTest, RotateNeighboursOrHalves) {
  for (const bool interleaved : {true, false}) {
    ExpectRows([=](RowInputs in, float* to) { Rotate(in.a, in.b, in.c, in.size, interleaved, to); },
               [=](RowInputs in, int64_t i) {
                 const int64_t partner = interleaved ? i ^ 1 : (i + in.size / 2) % in.size;
                 return double{in.a[i]} * in.b[i] + double{in.a[partner]} * in.c[i];
               },
               interleaved ? 748196230 : 2824072414);
  }
}

}  // namespace
}  // namespace kvkeep::kernels
