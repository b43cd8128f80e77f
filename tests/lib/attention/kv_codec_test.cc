#include "lib/attention/kv_codec.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "lib/attention/calibration.h"
#include "lib/attention/kv_constants.h"
#include "lib/attention/kv_transform.h"
#include "lib/attention/support.h"

namespace kvkeep::kernels {
namespace {

TEST(KvCodec, Fp8IsE4M3) {
  EXPECT_EQ(DecodeFp8(0x01), 0x1p-9F);
  EXPECT_EQ(DecodeFp8(0x08), 0x1p-6F);
  EXPECT_EQ(DecodeFp8(0x38), 1);
  EXPECT_EQ(DecodeFp8(0xFE), -448);
  for (int code = 0; code < 0x7E; ++code) {
    const float middle = (DecodeFp8(code) + DecodeFp8(code + 1)) / 2;
    EXPECT_EQ(EncodeFp8(DecodeFp8(code)), code);
    EXPECT_EQ(EncodeFp8(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(EncodeFp8(middle), code + code % 2);
    EXPECT_EQ(EncodeFp8(-std::nextafter(middle, 448.0F)), 0x80 + code + 1);
  }
}

TEST(KvCodec, Fp8SaturatesPast448) {
  for (const float huge : {449.0F, 480.0F, 1e30F, INFINITY}) {
    EXPECT_EQ(DecodeFp8(EncodeFp8(huge)), 448);
    EXPECT_EQ(DecodeFp8(EncodeFp8(-huge)), -448);
  }
}

TEST(KvCodec, Int4TakesTheNearestLevel) {
  for (int tenths = -1500; tenths <= 1500; ++tenths) {
    const float x = static_cast<float>(tenths) / 10;
    for (uint8_t code = 0; code < 16; ++code) {
      ASSERT_LE(std::abs(DecodeInt4(EncodeInt4(x)) - x), std::abs(DecodeInt4(code) - x)) << x;
    }
  }
}

TEST(KvCodec, RotatedVectorsComeBackWithinEachTypesErrorAtAnySize) {
  constexpr int32_t kDim = 128;
  for (const auto& [type, bound] :
       {std::pair{KvType::kInt8, 0.008}, {KvType::kFp8, 0.032}, {KvType::kInt4, 0.105}}) {
    for (const float size : {1e-6F, 1.0F, 6e4F}) {
      std::vector<float> vector = RandomFloats(kDim, 5);
      for (float& x : vector) x *= size / 2;
      Rotate(vector.data(), kDim, kDim);
      const float scale = DecodeScale(ChooseScale(type, vector.data(), kDim));
      double error = 0;
      for (const float x : vector) {
        error += std::pow(DecodeElement(type, EncodeElement(type, x / scale)) * scale - x, 2);
      }
      const double norm = std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0);
      EXPECT_LT(std::sqrt(error / norm), bound) << static_cast<int>(type) << " " << size;
    }
  }
}

TEST(KvConstants, AreRefusedIfDamagedOrAnotherModels) {
  const LayerShape shape{.kv_heads = 2, .key_dim = 16, .value_dim = 32};
  const Layout layout = Layout::Create({shape}).value();
  const LayerConstants good = LayerCalibration(shape, {}).Finish();
  const std::string bytes = SerializeConstants({good});
  const auto parses = [&](const std::string& given) {
    return KvTransforms::Parse(given, layout, 100).has_value();
  };
  EXPECT_TRUE(parses(bytes));
  EXPECT_TRUE(bytes.starts_with("kvkeep constants 1\n"));
  EXPECT_FALSE(parses("kvkeep constants 2" + bytes.substr(18)));
  EXPECT_FALSE(parses(bytes.substr(0, bytes.size() - 1)));
  EXPECT_FALSE(parses(SerializeConstants({good, good})));
  for (void (*damage)(LayerConstants&) :
       {+[](LayerConstants& layer) { layer.pairs[3] = 16; },
        +[](LayerConstants& layer) { layer.key_scales[0] = 0; },
        +[](LayerConstants& layer) { layer.value_means[9] = NAN; }}) {
    LayerConstants bad = good;
    damage(bad);
    EXPECT_FALSE(parses(SerializeConstants({bad})));
  }
}

}  // namespace
}  // namespace kvkeep::kernels
