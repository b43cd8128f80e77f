// Widens a tile's fp8 or int4 codes to elements that its products can load. Compiled once for each
// instruction set.
#if defined(KVKEEP_KERNELS_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_UNPACK_INL_H
#undef KVKEEP_KERNELS_UNPACK_INL_H
#else
#define KVKEEP_KERNELS_UNPACK_INL_H
#endif

#include <array>

#include "kernels/page_tile.h"
#include "kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// An E4M3 code, moved into the fields of a 16-bit float, is its value over this.
inline constexpr float kUnpackedFp8Unit = 256;

HWY_INLINE void UnpackFp8(const std::byte* codes, int64_t count, std::byte* halves) {
  const hn::CappedTag<int16_t, 32> words;
  const hn::Rebind<int8_t, decltype(words)> bytes;
  for (int64_t i = 0; i < count; i += hn::MaxLanes(words)) {
    const auto code =
        hn::PromoteTo(words, hn::LoadU(bytes, reinterpret_cast<const int8_t*>(codes) + i));
    // The sign has spread to the exponent's top bit.
    hn::StoreU(hn::AndNot(hn::Set(words, 0x4000), hn::ShiftLeft<7>(code)), words,
               reinterpret_cast<int16_t*>(halves) + i);
  }
}

alignas(16) inline constexpr auto kInt4Values = [] {
  std::array<int8_t, 16> values{};
  for (size_t code = 0; code < values.size(); ++code) values[code] = DecodeInt4(code);
  return values;
}();

// To int8, in the order of ElementIndex.
template <KvSide kSide>
HWY_INLINE void UnpackInt4(const std::byte* codes, int64_t count, std::byte* levels) {
  const hn::CappedTag<int8_t, 64> tag;
  const hn::RebindToUnsigned<decltype(tag)> unsigned_tag;
  const auto table = hn::LoadDup128(tag, kInt4Values.data());
  auto* to = reinterpret_cast<int8_t*>(levels);
  for (int64_t i = 0; i < count / 2; i += hn::MaxLanes(tag)) {
    const auto pairs = hn::LoadU(unsigned_tag, reinterpret_cast<const uint8_t*>(codes) + i);
    const auto low =
        hn::TableLookupBytes(table, hn::BitCast(tag, hn::And(pairs, hn::Set(unsigned_tag, 15))));
    const auto high = hn::TableLookupBytes(table, hn::BitCast(tag, hn::ShiftRight<4>(pairs)));
    if constexpr (kSide == KvSide::kKeys) {
      hn::StoreU(low, tag, to + i);
      hn::StoreU(high, tag, to + count / 2 + i);
    } else {
      hn::StoreInterleaved2(low, high, tag, to + 2 * i);
    }
  }
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
