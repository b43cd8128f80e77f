// How a model's keys and values fall into blocks, and how many bytes those take. An immutable
// value, safe to share between threads.
#pragma once

#include <cstdint>
#include <vector>

#include "kvkeep/attention_span.h"
#include "kvkeep/kv_format.h"
#include "kvkeep/result.h"

namespace kvkeep {

inline constexpr int32_t kDefaultBlockTokens = 16;
// Block sizes in bytes are multiples of this, as direct I/O and returning memory both require.
inline constexpr int64_t kBlockAlignmentBytes = 4096;

// One attention layer that stores keys and values.
struct LayerShape {
  int32_t kv_heads = 0;
  int32_t key_dim = 0;
  int32_t value_dim = 0;
  bool value_in_key = false;  // MLA: only keys are stored; a value is their first `value_dim`.
  AttentionSpan span;
  // A sequence's first block is at 16 bits whatever this says: most heads rest their attention on
  // the first tokens, so errors there reach every output. With `value_in_key`, only `keys` counts.
  KvFormat format;

  int64_t bytes_per_token() const;  // Scales included.
  int64_t first_block_bytes_per_token() const;
};

// Layers with the same span. One block of a group holds `block_tokens` tokens of all its layers.
struct LayerGroup {
  AttentionSpan span;
  int64_t block_bytes = 0;
  int64_t first_block_bytes = 0;  // More than `block_bytes` only if a layer is quantised.
};

// Where a layer's `block_tokens * bytes_per_token()` bytes lie in each block of its group.
struct LayerPlacement {
  LayerShape shape;
  int32_t group = 0;
  int64_t offset_bytes = 0;
  int64_t first_offset_bytes = 0;  // In a sequence's first block.
};

class Layout {
 public:
  // `block_tokens` is 16, 32, 64, 128 or 256.
  static Result<Layout> Create(const std::vector<LayerShape>& layers,
                               int32_t block_tokens = kDefaultBlockTokens);

  int32_t block_tokens() const { return block_tokens_; }
  const std::vector<LayerPlacement>& layers() const { return layers_; }
  const std::vector<LayerGroup>& groups() const { return groups_; }

  // Whether any layer stores its keys or values in fewer than 16 bits.
  bool quantised() const;

  int32_t BlocksFor(int32_t tokens) const;

  // The size of block `index` of a sequence, in one group.
  int64_t BlockBytes(int32_t group, int32_t index) const;

  // One block of each group, other than a sequence's first.
  int64_t RowBytes() const;

  // How many tokens of one sequence `budget_bytes` holds in every layer at once.
  int64_t TokensThatFit(int64_t budget_bytes) const;

  // The most that one sequence holds on its way to `tokens`, at up to `step_tokens` a step.
  int64_t PeakBytes(int32_t tokens, int32_t step_tokens) const;

  // The longest sequence, up to `limit`, whose PeakBytes is within `budget_bytes`.
  int32_t LongestSequence(int64_t budget_bytes, int32_t step_tokens, int32_t limit) const;

 private:
  Layout() = default;

  int32_t block_tokens_ = 0;
  std::vector<LayerPlacement> layers_;
  std::vector<LayerGroup> groups_;
};

}  // namespace kvkeep
