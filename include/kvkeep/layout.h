// How a model's keys, values and recurrent state fall into blocks, and how many bytes those take.
// An immutable value, safe to share between threads.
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
// The largest block that every tier takes. A larger state is cut into several groups.
inline constexpr int64_t kMaxStateBlockBytes = int64_t{128} << 20;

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

// Where one recurrent layer's state lies in a block of its state group. Such a block holds no
// tokens, but all that its layers remember after one of them. Its bytes are opaque to the cache.
struct StatePlacement {
  int64_t bytes = 0;
  int32_t group = 0;         // Among the state groups.
  int64_t offset_bytes = 0;  // A multiple of 64.
};

class Layout {
 public:
  // `block_tokens` is 16, 32, 64, 128 or 256. `state_bytes` has the size of one sequence's state in
  // each recurrent layer. A model may have either kind of layer, or both.
  static Result<Layout> Create(const std::vector<LayerShape>& layers,
                               int32_t block_tokens = kDefaultBlockTokens,
                               const std::vector<int64_t>& state_bytes = {},
                               int64_t max_state_block_bytes = kMaxStateBlockBytes);

  int32_t block_tokens() const { return block_tokens_; }
  const std::vector<LayerPlacement>& layers() const { return layers_; }
  const std::vector<LayerGroup>& groups() const { return groups_; }  // Of attention layers.

  bool has_state() const { return !state_layers_.empty(); }
  const std::vector<StatePlacement>& state_layers() const { return state_layers_; }
  const std::vector<int64_t>& state_groups() const { return state_groups_; }  // Bytes of a block.

  // Where groups of both kinds are numbered together, the state groups come last.
  int32_t num_groups() const { return static_cast<int32_t>(groups_.size() + state_groups_.size()); }

  // Whether any layer stores its keys or values in fewer than 16 bits.
  bool quantised() const;

  int32_t BlocksFor(int32_t tokens) const;

  // The size of block `index` of a sequence, in one group of either kind.
  int64_t BlockBytes(int32_t group, int32_t index) const;

  // One block of each group of attention layers: any but a sequence's first, and its first.
  int64_t RowBytes() const;
  int64_t FirstRowBytes() const;

  // One block of each state group: a running sequence's state, or a checkpoint of one.
  int64_t StateBytes() const;

  // How many tokens of one sequence `budget_bytes` holds in every layer at once. With no attention
  // layer that is none, or the largest int32_t.
  int64_t TokensThatFit(int64_t budget_bytes) const;

  // The most that one sequence must hold on its way to `tokens`, at up to `step_tokens` a step.
  // That is one state: checkpoints give way.
  int64_t PeakBytes(int32_t tokens, int32_t step_tokens) const;

  // The longest sequence, up to `limit`, whose PeakBytes is within `budget_bytes`.
  int32_t LongestSequence(int64_t budget_bytes, int32_t step_tokens, int32_t limit) const;

 private:
  Layout() = default;

  Status PlaceState(const std::vector<int64_t>& state_bytes, int64_t max_block_bytes);

  int32_t block_tokens_ = 0;
  std::vector<LayerPlacement> layers_;
  std::vector<LayerGroup> groups_;
  std::vector<StatePlacement> state_layers_;
  std::vector<int64_t> state_groups_;
};

}  // namespace kvkeep
