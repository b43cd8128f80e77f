// One layer's keys and values in pages, and the kernels that store them. The views own nothing;
// team.h says how threads call a kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kvkeep/kv_format.h"
#include "lib/team/team.h"

namespace kvkeep::kernels {

struct ChannelConstants {
  const float* means = nullptr;  // [KV head][dimension]
  const float* scales = nullptr;
};

// A quantised layer's constants (kv_transform.h), or all null for none.
struct KvTransform {
  ChannelConstants keys;  // The means are those at position 0, and turn with RoPE.
  ChannelConstants values;
  const int32_t* pairs = nullptr;  // [key_dim / 2][2] The channels that turn together.
  // By CosSinIndex: each pair's cosine and sine, averaged over each tile.
  const float* cos_sin = nullptr;
};

// Where one layer lies in each block, and in what form. page_tile.h has the layout.
struct PagedLayer {
  int32_t block_tokens = 0;  // A power of two, from 16 up.
  int64_t offset_bytes = 0;
  int32_t kv_heads = 0;
  int32_t key_dim = 0;
  int32_t value_dim = 0;
  bool value_in_key = false;  // MLA: a value is the first `value_dim` elements of its key.
  KvFormat format;
  int64_t first_offset_bytes = 0;  // In block 0, where every layer is at 16 bits.
  KvTransform transform;
};

// One sequence's share of a step: rows [first_row, first_row + tokens) of the step's tensors, at
// positions from `first_position` on.
struct PagedSequence {
  // Entry i holds positions [i, i + 1) * block_tokens. A null entry is a hole: attention goes
  // on as if those positions did not exist.
  std::span<std::byte* const> pages;
  int32_t first_position = 0;
  int32_t tokens = 0;
  int32_t first_row = 0;
  // How many leading positions lie in the same pages as those of the sequence before
  // (GroupSharers).
  int32_t shared_tokens = 0;
};

// [row][head][dimension], with strides in elements and contiguous dimensions.
template <typename T>
struct HeadsView {
  T* data = nullptr;
  int64_t row_stride = 0;
  int64_t head_stride = 0;

  T* at(int64_t row, int64_t head) const { return data + row * row_stride + head * head_stride; }
};

// These code each token by itself. What is stored is always finite, so that one row cannot harm
// another: magnitudes past 65504 saturate, and NaN becomes zero. Such a row is no longer the
// model's, and its entry of `overflowed` ([row], or empty) is set to 1. No entry is ever cleared.
void AppendKeys(const PagedLayer& layer, std::span<const PagedSequence> sequences,
                HeadsView<const float> keys, Team& team, std::span<uint8_t> overflowed = {});
// Does nothing if `layer.value_in_key`.
void AppendValues(const PagedLayer& layer, std::span<const PagedSequence> sequences,
                  HeadsView<const float> values, Team& team, std::span<uint8_t> overflowed = {});

// One head's vector at a position that is written, as attention sees it. For one thread.
void ReadKeys(const PagedLayer& layer, std::span<std::byte* const> pages, int32_t position,
              int32_t kv_head, float* key);
void ReadValues(const PagedLayer& layer, std::span<std::byte* const> pages, int32_t position,
                int32_t kv_head, float* value);

}  // namespace kvkeep::kernels
