// Finds the tiles of one KV head in a sequence's pages, with the arithmetic done once. Private to
// this folder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "lib/attention/page_tile.h"

namespace kvkeep::kernels {

class HeadTiles {
 public:
  // Offsets count from the tile's start.
  struct Form {
    TilePart keys;
    TilePart values;
    int64_t offset_bytes;  // Of the head's first tile in its block.
    int64_t bytes;
  };

  HeadTiles(const PagedLayer& layer, int32_t kv_head)
      : layer_(layer), first_(FormOf(kv_head, 0)), later_(FormOf(kv_head, layer.block_tokens)) {}

  const PagedLayer& layer() const { return layer_; }
  const Form& FormAt(int32_t position) const {
    return position < layer_.block_tokens ? first_ : later_;
  }

  // Null for a hole.
  const std::byte* TileAt(std::span<std::byte* const> pages, int32_t position) const {
    const std::byte* page = PageAt(layer_, pages, position);
    if (page == nullptr) return nullptr;
    const Form& form = FormAt(position);
    return page + form.offset_bytes +
           (position & (layer_.block_tokens - 1)) / kTileTokens * form.bytes;
  }

 private:
  Form FormOf(int32_t kv_head, int32_t position) const {
    Form form{.keys = PartOf(layer_, KvSide::kKeys, kv_head, position),
              .values = PartOf(layer_, KvSide::kValues, kv_head, position),
              .offset_bytes = form.keys.codes_offset};
    for (TilePart* part : {&form.keys, &form.values}) {
      part->codes_offset -= form.offset_bytes;
      part->scales_offset -= form.offset_bytes;
    }
    form.bytes =
        form.values.codes_offset + kTileTokens * CodeBytes(form.values.type, layer_.value_dim);
    return form;
  }

  const PagedLayer& layer_;
  Form first_;
  Form later_;
};

}  // namespace kvkeep::kernels
