#include "lib/cuda/unpack.cuh"

#include <gtest/gtest.h>

#include <array>
#include <bit>

namespace kvkeep::cuda {
namespace {

// Byte `place` of 8 has `code`, and the others differ from it.
std::array<uint8_t, 8> BytesAround(int code, int place) {
  std::array<uint8_t, 8> bytes{};
  for (int i = 0; i < 8; ++i) bytes[i] = code + 37 * (i - place);
  return bytes;
}

float HalfAt(uint4 halves, int place) {
  return ptx::HalfToFloat(std::bit_cast<std::array<uint16_t, 8>>(halves)[place]);
}

TEST(UnpackTest, EveryByteCodeInEveryPlaceIsWhatTheCodecSays) {
  for (const KvType type : {KvType::kFp8, KvType::kInt8}) {
    for (int i = 0; i < 256 * 8; ++i) {
      const uint4 halves = UnpackBytes(type, std::bit_cast<uint2>(BytesAround(i / 8, i % 8)));
      ASSERT_EQ(HalfAt(halves, i % 8) * CodeUnit(type), kernels::DecodeElement(type, i / 8)) << i;
    }
  }
}

TEST(UnpackTest, EveryPairOfNibblesInEveryPlaceIsWhatTheCodecSays) {
  for (int i = 0; i < 256 * 8; ++i) {
    const int code = i / 8;
    const int place = i % 8;
    const auto codes = std::bit_cast<uint2>(BytesAround(code, place));
    const uint4 in_order = UnpackNibbles(place < 4 ? codes.x : codes.y);
    uint4 apart[2];
    UnpackNibblesApart(codes, apart[0], apart[1]);
    for (const int nibble : {0, 1}) {
      const float expected = kernels::DecodeElement(KvType::kInt4, code >> (4 * nibble) & 15);
      ASSERT_EQ(HalfAt(in_order, place % 4 * 2 + nibble), expected) << i;
      ASSERT_EQ(HalfAt(apart[nibble], place), expected) << i;
    }
  }
}

}  // namespace
}  // namespace kvkeep::cuda
