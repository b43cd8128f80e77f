#include "kvkeep/kv_format.h"

#include <gmock/gmock.h>

#include <vector>

#include "kvkeep/layout.h"

namespace kvkeep {
namespace {

Result<Layout> SmolLayout(std::string_view format) {
  const LayerShape layer{
      .kv_heads = 3, .key_dim = 64, .value_dim = 64, .format = ParseKvFormat(format).value()};
  return Layout::Create(std::vector(30, layer));
}

TEST(KvFormat, ReadsNamesAsPeopleTypeThem) {
  EXPECT_EQ(ParseKvFormat("auto"), KvFormat());
  EXPECT_EQ(ParseKvFormat("FP8_E4M3"), (KvFormat{KvType::kFp8, KvType::kFp8}));
  EXPECT_EQ(ParseKvFormat(" Int8 / int4"), (KvFormat{KvType::kInt8, KvType::kInt4}));
  for (const char* name : {"f16", "fp8", "int8", "int4", "int8/int4", "f16/fp8"}) {
    EXPECT_EQ(KvFormatName(ParseKvFormat(name).value()), name);
  }
  for (const char* name : {"", "/", "int8/", "int2", "fp8_e5m2", "int8/int4/int4"}) {
    EXPECT_EQ(ParseKvFormat(name), std::nullopt) << name;
  }
}

TEST(KvFormat, BytesCountScales) {
  EXPECT_EQ(SmolLayout("int8")->layers()[0].shape.bytes_per_token(), 3 * (66 + 66));
  EXPECT_EQ(SmolLayout("int8/int4")->layers()[0].shape.bytes_per_token(), 3 * (66 + 34));
  EXPECT_EQ(SmolLayout("f16/fp8")->layers()[0].shape.bytes_per_token(), 3 * (128 + 66));
}

TEST(KvFormat, TheFirstBlockStaysAtSixteenBits) {
  const Layout layout = SmolLayout("int4").value();
  EXPECT_EQ(layout.BlockBytes(0, 0), 368640);
  EXPECT_EQ(layout.BlockBytes(0, 1), 98304);
  EXPECT_EQ(layout.layers()[29].first_offset_bytes, 29 * 16 * 768);
  EXPECT_EQ(layout.PeakBytes(2048, 512), 368640 + 127 * 98304);
  EXPECT_EQ(layout.TokensThatFit(368640 + 127 * 98304), 2048);
  EXPECT_EQ(layout.TokensThatFit(368640 - 1), 0);
}

TEST(KvFormat, ASequenceOf2048TokensShrinksAsPromised) {
  const auto bytes = [](const char* format) {
    return 1.0 * SmolLayout(format)->PeakBytes(2048, 1);
  };
  EXPECT_GE(bytes("f16") / bytes("fp8"), 1.9);
  EXPECT_GE(bytes("f16") / bytes("int8"), 1.9);
  EXPECT_GE(bytes("f16") / bytes("int4"), 3.5);
}

TEST(KvFormat, RefusesHeadsThatTheCodecsCannotTile) {
  LayerShape layer{.kv_heads = 1, .key_dim = 24, .value_dim = 24};
  EXPECT_TRUE(Layout::Create({layer}));
  layer.format.keys = KvType::kInt8;
  EXPECT_THAT(Layout::Create({layer}).error().message, testing::HasSubstr("multiple of 16"));
}

}  // namespace
}  // namespace kvkeep
