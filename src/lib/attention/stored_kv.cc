#include "lib/attention/paged_kv.h"

#include <algorithm>
#include <vector>

#include "lib/attention/kv_transform.h"
#include "lib/attention/page_tile.h"
#include "lib/base/check.h"
#include "lib/base/float16.h"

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
