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
  ASSERT_EQ(kModelKernelVersion, 2) << "new hashes need a new version";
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

TEST(RowsTest, RmsNorm) {
  ExpectRows([](RowInputs in, float* to) { RmsNorm(in.a, in.size, 0.5F, to); },
             [](RowInputs in, int64_t i) {
               double squares = 0;
               for (int64_t j = 0; j < in.size; ++j) squares += double{in.a[j]} * in.a[j];
               return in.a[i] / std::sqrt(squares / static_cast<double>(in.size) + 0.5);
             },
             588037161);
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
