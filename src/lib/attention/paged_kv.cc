#include "lib/attention/paged_kv.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "lib/attention/kv_transform.h"
#include "lib/attention/page_tile.h"
#include "lib/base/check.h"
#include "lib/base/float16.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/attention/paged_kv.cc"
#include <hwy/foreach_target.h>

#include "lib/attention/tile-inl.h"
#include "lib/attention/transform-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {
namespace {

using Half = hwy::float16_t;

constexpr int64_t kAppendedAtOnce = 4;

// Rounds Storable(x) to the nearest. Returns whether any x Overflows.
bool StoreHalves(const float* from, int64_t count, Half* to, int64_t to_stride) {
  const hn::Rebind<Half, FloatTag> halves_tag;
  auto in_range = hn::FirstN(kFloats, kLanes);
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, count - i);
    float tail[kLanes] = {};  // Highway 1.0 has no LoadN.
    if (lanes < kLanes) std::copy_n(from + i, lanes, tail);
    Floats values = hn::LoadU(kFloats, lanes < kLanes ? tail : from + i);
    in_range = hn::And(in_range, hn::Lt(hn::Abs(values), hn::Set(kFloats, kHalfOverflow)));
    values = hn::Clamp(hn::IfThenZeroElse(hn::IsNaN(values), values),
                       hn::Set(kFloats, -kLargestHalf), hn::Set(kFloats, kLargestHalf));
    if (to_stride == 1 && lanes == kLanes) {
      hn::StoreU(hn::DemoteTo(halves_tag, values), halves_tag, to + i);
      continue;
    }
    Half halves[kLanes];
    hn::StoreU(hn::DemoteTo(halves_tag, values), halves_tag, halves);
    for (int64_t lane = 0; lane < lanes; ++lane) to[(i + lane) * to_stride] = halves[lane];
  }
  return !hn::AllTrue(kFloats, in_range);
}

// Stores one head of positions [first, end), which lie in one tile.
HWY_FLATTEN void AppendToTile(const PagedLayer& layer, const PagedSequence& sequence,
                              int32_t kv_head, int32_t first, int32_t end,
                              HeadsView<const float> rows, KvSide side,
                              std::span<uint8_t> overflowed) {
  std::byte* page = PageAt(layer, sequence.pages, first);
  const int32_t dim = DimOf(layer, side);
  const bool quantised = IsQuantised(layer, side);
  KVKEEP_CHECK(page != nullptr && (!quantised || dim <= kMaxQuantisedDim));
  const TilePart part = PartOf(layer, side, kv_head, first);
  const HeadTransform transform(layer, side, kv_head);
  float offsets[kMaxQuantisedDim];
  float transformed[kMaxQuantisedDim];
  if (quantised) transform.FindOffsets(first, offsets);
  for (int32_t position = first; position < end; ++position) {
    const int32_t index = sequence.first_row + position - sequence.first_position;
    const float* row = rows.at(index, kv_head);
    bool overflows = false;
    if (quantised) {
      overflows = transform.Store(row, position, offsets, transformed);
      row = transformed;
    }
    const int32_t token = position % kTileTokens;
    if (part.type == KvType::kF16) {
      Half* halves = reinterpret_cast<Half*>(page + part.codes_offset);
      overflows |= StoreHalves(row, dim, halves + ElementIndex(side, dim, token, 0),
                               ElementIndex(side, dim, 0, 1));
    } else {
      StoreCodes(row, FindScale(part.type, row, dim), side, dim, token, part, page);
    }
    if (overflows && !overflowed.empty()) {  // Other threads have the row's other heads.
      std::atomic_ref(overflowed[index]).store(1, std::memory_order_relaxed);
    }
  }
}

// An item is one head of one tile, so no two threads write to one cache line.
void Append(const PagedLayer& layer, std::span<const PagedSequence> sequences,
            HeadsView<const float> rows, KvSide side, Team& team, std::span<uint8_t> overflowed) {
  const auto items_of = [&](const PagedSequence& sequence) {
    const int64_t span = sequence.first_position % kTileTokens + sequence.tokens;
    return sequence.tokens == 0 ? 0 : hwy::DivCeil(span, kTileTokens) * layer.kv_heads;
  };
  int64_t items = 0;
  for (const PagedSequence& sequence : sequences) items += items_of(sequence);
  team.ForEachRange(items, kAppendedAtOnce, [&](int64_t first, int64_t end) HWY_ATTR {
    auto sequence = sequences.begin();
    int64_t start = 0;  // The sequence's first item.
    for (int64_t item = first; item < end; ++item) {
      while (item >= start + items_of(*sequence)) start += items_of(*sequence++);
      const int64_t tile = sequence->first_position / kTileTokens + (item - start) / layer.kv_heads;
      AppendToTile(
          layer, *sequence, (item - start) % layer.kv_heads,
          std::max<int64_t>(sequence->first_position, tile * kTileTokens),
          std::min<int64_t>(sequence->first_position + sequence->tokens, (tile + 1) * kTileTokens),
          rows, side, overflowed);
    }
  });
}

}  // namespace
}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvkeep::kernels {
namespace {

void ReadVector(const PagedLayer& layer, KvSide side, std::span<std::byte* const> pages,
                int32_t position, int32_t kv_head, float* vector) {
  const std::byte* page = PageAt(layer, pages, position);
  KVKEEP_CHECK(page != nullptr);
  const TilePart part = PartOf(layer, side, kv_head, position);
  const int32_t dim = DimOf(layer, side);
  const int32_t token = position % kTileTokens;
  if (part.type == KvType::kF16) {
    const auto* halves = reinterpret_cast<const Float16*>(page + part.codes_offset);
    for (int32_t i = 0; i < dim; ++i) {
      vector[i] = static_cast<float>(halves[ElementIndex(side, dim, token, i)]);
    }
  } else {
    LoadCodes(page, part, side, dim, token, vector);
  }
  if (IsQuantised(layer, side)) FromStored(layer, side, kv_head, position, 1, vector);
}

}  // namespace

HWY_EXPORT(Append);

void AppendKeys(const PagedLayer& layer, std::span<const PagedSequence> sequences,
                HeadsView<const float> keys, Team& team, std::span<uint8_t> overflowed) {
  HWY_DYNAMIC_DISPATCH(Append)(layer, sequences, keys, KvSide::kKeys, team, overflowed);
}

void AppendValues(const PagedLayer& layer, std::span<const PagedSequence> sequences,
                  HeadsView<const float> values, Team& team, std::span<uint8_t> overflowed) {
  if (layer.value_in_key) return;
  HWY_DYNAMIC_DISPATCH(Append)(layer, sequences, values, KvSide::kValues, team, overflowed);
}

void ReadKeys(const PagedLayer& layer, std::span<std::byte* const> pages, int32_t position,
              int32_t kv_head, float* key) {
  ReadVector(layer, KvSide::kKeys, pages, position, kv_head, key);
}

void ReadValues(const PagedLayer& layer, std::span<std::byte* const> pages, int32_t position,
                int32_t kv_head, float* value) {
  if (!layer.value_in_key)
    return ReadVector(layer, KvSide::kValues, pages, position, kv_head, value);
  std::vector<float> key(layer.key_dim);
  ReadKeys(layer, pages, position, kv_head, key.data());
  std::copy_n(key.begin(), layer.value_dim, value);
}

}  // namespace kvkeep::kernels
#endif
