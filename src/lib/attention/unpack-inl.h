// Presents a tile's keys and values as elements that its products can load. Compiled once for each
// instruction set.
#if defined(KVKEEP_KERNELS_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_UNPACK_INL_H
#undef KVKEEP_KERNELS_UNPACK_INL_H
#else
#define KVKEEP_KERNELS_UNPACK_INL_H
#endif

#include <array>

#include "lib/attention/attention_plan.h"
#include "lib/attention/page_tile.h"
#include "lib/attention/tile-inl.h"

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

// A tile's keys or values. An element is worth `unit` times its token's scale.
struct Elements {
  const std::byte* data;
  bool halves;              // Or else int8.
  const ScaleBits* scales;  // Null if they are all 1.
  float unit;

  HWY_INLINE TileRow Scales() const {
    TileRow row;
    HWY_UNROLL(4)
    for (ptrdiff_t v = 0; v < kVectors; ++v) {
      row.vectors[v] = hn::Set(kFloats, unit);
      if (scales == nullptr) continue;
      const auto* bits = reinterpret_cast<const hwy::bfloat16_t*>(scales) + v * kLanes;
      row.vectors[v] = hn::Mul(LoadAsFloats(bits), row.vectors[v]);
    }
    return row;
  }
};

HWY_INLINE bool ReadsInPlace(const PagedLayer& layer) {
  const auto in_place = [](KvType type) { return type == KvType::kF16 || type == KvType::kInt8; };
  return in_place(layer.format.keys) && in_place(layer.format.values) && !layer.value_in_key;
}

// Reads fp8 and int4 into `room`, and the other types in place.
template <KvSide kSide>
HWY_INLINE Elements Unpack(const std::byte* tile, const TilePart& part, int64_t dim, Half* room) {
  const std::byte* codes = tile + part.codes_offset;
  if (part.type == KvType::kF16) return {codes, true, nullptr, 1};
  const auto* scales = reinterpret_cast<const ScaleBits*>(tile + part.scales_offset);
  if (part.type == KvType::kInt8) return {codes, false, scales, 1};
  auto* unpacked = reinterpret_cast<std::byte*>(room);
  if (part.type == KvType::kInt4) {
    UnpackInt4<kSide>(codes, kTileTokens * dim, unpacked);
    return {unpacked, false, scales, 1};
  }
  UnpackFp8(codes, kTileTokens * dim, unpacked);
  return {unpacked, true, scales, kUnpackedFp8Unit};
}

template <typename T>
void CopyToPaddedRows(const PagedLayer& layer, const std::byte* from, Range range, Half* room) {
  const int64_t dim = PaddedValueDim(layer);
  const KvSide side = layer.value_in_key ? KvSide::kKeys : KvSide::kValues;
  for (int64_t position = range.first; position < range.end; ++position) {
    const int64_t token = position % kTileTokens;
    T* row = reinterpret_cast<T*>(room) + token * dim;
    for (int32_t i = 0; i < layer.value_dim; ++i) {
      row[i] = reinterpret_cast<const T*>(from)[ElementIndex(side, layer.value_dim, token, i)];
    }
    std::fill(row + layer.value_dim, row + dim, T{});
  }
}

// In rows of PaddedValueDim. Values that are part of keys, or not whole tiles wide, are copied.
HWY_INLINE Elements UnpackValues(const PagedLayer& layer, const std::byte* tile,
                                 const TilePart& part, const Elements& keys, Range range,
                                 Half* room) {
  Elements values =
      layer.value_in_key ? keys : Unpack<KvSide::kValues>(tile, part, layer.value_dim, room);
  if (!layer.value_in_key && layer.value_dim == PaddedValueDim(layer)) return values;
  (values.halves ? CopyToPaddedRows<Half> : CopyToPaddedRows<int8_t>)(layer, values.data, range,
                                                                      room);
  values.data = reinterpret_cast<const std::byte*>(room);
  return values;
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
