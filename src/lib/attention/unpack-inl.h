// Presents a tile's keys and values as elements that can be rounded to pairs. Compiled once for
// each instruction set.
#if defined(KVKEEP_KERNELS_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_UNPACK_INL_H
#undef KVKEEP_KERNELS_UNPACK_INL_H
#else
#define KVKEEP_KERNELS_UNPACK_INL_H
#endif

#include <algorithm>
#include <array>

#include "lib/attention/attention_plan.h"
#include "lib/attention/page_tile.h"
#include "lib/attention/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// An E4M3 code, moved into the fields of a 16-bit float, is its value over this.
inline constexpr float kUnpackedFp8Unit = 256;
inline constexpr int16_t kUnpackedFp8Exponent = 15;  // Its highest exponent field.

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

// A tile's keys or values, in the order of ElementIndex.
struct Elements {
  const std::byte* data;
  bool are_halves;  // Or else int8.

  const Half* halves() const { return reinterpret_cast<const Half*>(data); }

  // Calls `body` with a pointer of their type.
  template <typename Body>
  HWY_INLINE void Visit(const Body& body) const {
    if (are_halves) return body(halves());
    body(reinterpret_cast<const int8_t*>(data));
  }
};

// Reads fp8 and int4 into `room`, and the other types in place.
template <KvSide kSide>
HWY_INLINE Elements Unpack(const std::byte* tile, const TilePart& part, int64_t dim, Half* room) {
  const std::byte* codes = tile + part.codes_offset;
  if (part.type == KvType::kF16) return {codes, true};
  if (part.type == KvType::kInt8) return {codes, false};
  auto* unpacked = reinterpret_cast<std::byte*>(room);
  if (part.type == KvType::kInt4) {
    UnpackInt4<kSide>(codes, kTileTokens * dim, unpacked);
    return {unpacked, false};
  }
  UnpackFp8(codes, kTileTokens * dim, unpacked);
  return {unpacked, true};
}

// With PaddedKeyDim dimensions. Only halves can need padding.
HWY_INLINE Elements UnpackKeys(const PagedLayer& layer, const std::byte* tile, const TilePart& part,
                               const ThreadScratch& scratch) {
  const Elements keys = Unpack<KvSide::kKeys>(tile, part, layer.key_dim, scratch.unpacked);
  if (layer.key_dim == PaddedKeyDim(layer)) return keys;
  auto* padded = reinterpret_cast<std::byte*>(scratch.padded);
  constexpr int64_t kDimensionBytes = kTileTokens * sizeof(Half);
  std::fill(std::copy_n(keys.data, layer.key_dim * kDimensionBytes, padded),
            padded + PaddedKeyDim(layer) * kDimensionBytes, std::byte{0});
  return {padded, true};
}

template <typename T>
HWY_NOINLINE void CopyToPaddedRows(const PagedLayer& layer, const T* from, Half* room) {
  const int64_t dim = PaddedValueDim(layer);
  const int32_t value_dim = layer.value_dim;
  const KvSide side = layer.value_in_key ? KvSide::kKeys : KvSide::kValues;
  for (int32_t token = 0; token < kTileTokens; ++token) {
    T* row = reinterpret_cast<T*>(room) + token * dim;
    for (int32_t i = 0; i < value_dim; ++i) {
      row[i] = from[ElementIndex(side, value_dim, token, i)];
    }
    std::fill(row + value_dim, row + dim, T{});
  }
}

// In rows of PaddedValueDim. Values that are part of keys, whose `part` this then is, or that are
// not whole tiles wide, are copied.
HWY_INLINE Elements UnpackValues(const PagedLayer& layer, const std::byte* tile,
                                 const TilePart& part, const ThreadScratch& scratch) {
  const Elements values =
      layer.value_in_key ? Unpack<KvSide::kKeys>(tile, part, layer.key_dim, scratch.unpacked)
                         : Unpack<KvSide::kValues>(tile, part, layer.value_dim, scratch.unpacked);
  if (!layer.value_in_key && layer.value_dim == PaddedValueDim(layer)) return values;
  values.Visit([&](const auto* from) HWY_ATTR { CopyToPaddedRows(layer, from, scratch.padded); });
  return {reinterpret_cast<const std::byte*>(scratch.padded), values.are_halves};
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
