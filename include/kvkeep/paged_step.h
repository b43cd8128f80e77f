// One forward pass over some sequences of a PagedCache: for each layer in turn, Append and then
// Attend, or run kernels of your own on its pages or its state; at the end, Commit. Move-only, and
// safe from any thread. It may outlive its cache, and then only returns errors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvkeep/executor.h"
#include "kvkeep/result.h"
#include "kvkeep/tensor.h"

namespace kvkeep {

// Of a sequence, and of a step. With KV constants, a sequence has up to 2^21.
inline constexpr int32_t kMaxSequenceTokens = 1 << 30;

struct AttendOptions {
  std::optional<float> scale;  // Of scores. The default is 1 / sqrt(key_dim).
  float soft_cap = 0;          // If not 0, a score s becomes soft_cap * tanh(s / soft_cap).
  float max_alibi_bias = 0;    // If above 0, scores then fall with distance, at a slope per head.
  std::vector<float> sinks;    // [head] If given, one more score, whose value is zero.
};

// One layer's bytes in each block of one sequence: entry i holds positions [i, i + 1) *
// block_tokens. An empty entry is a block that the layer's span no longer sees.
using LayerPages = std::vector<std::span<std::byte>>;

// One recurrent layer's state of one sequence. The two never overlap, and are aligned to 64 bytes.
struct LayerState {
  // Before the step's first token. Empty at position 0, where a model starts afresh.
  std::span<const std::byte> before;
  // For the state after its last token. Its bytes are arbitrary, so write all of them.
  std::span<std::byte> after;
};

class PagedStep {
 public:
  // A step that was moved from may only be assigned to or destroyed.
  PagedStep(PagedStep&& other) noexcept;
  PagedStep& operator=(PagedStep&& other) noexcept;
  ~PagedStep();  // Aborts, unless it has committed.

  // The tokens of all its sequences together. Tensors have this many rows, in the step's order.
  int32_t rows() const;

  // Each sequence's tokens, first position, page tables and states. Valid until the step ends. On
  // the CPU, kernels of your own may store every layer through these, as an Executor does: Commit
  // takes that to be so if Append, MapLayer, MapState and Attend were never called.
  std::span<const StepSequence> sequences() const;

  // The same without page tables and states, for a caller that must Append or map every layer.
  std::vector<StepSequence> parts() const;

  // Stores keys [row][kv_heads][key_dim], after RoPE, and values [row][kv_heads][value_dim]. A
  // layer with `value_in_key` takes no values. Commit reports rows that overflow.
  Status Append(int32_t layer, const InputTensor& keys, const InputTensor& values = {});

  // In place of Append, for a kernel of your own: the layer's pages, for each sequence, until the
  // step ends. The layer now counts as appended, so you must store every row before Commit, and
  // nothing checks them for overflow. Write only the step's own positions: earlier blocks are
  // shared. The form within a page is yours to choose, unless you use Attend. On a GPU, call this
  // first, and then launch on the step's stream, before any other call on the cache: that may move
  // blocks, and mapping again finds them.
  Result<std::vector<LayerPages>> MapLayer(int32_t layer);

  // The same for a recurrent layer, by its index in Layout::state_layers(): its state, for each
  // sequence. Write every `after` before Commit, in a form of your choice. A hit gives the bits of
  // a cold run only if those do not depend on how the tokens are cut into steps.
  Result<std::vector<LayerState>> MapState(int32_t state_layer);

  // While this lives, what the step has mapped stays addressable even if the cache closes, though
  // it is not the step's once that has ended. For bindings, which cannot take back an array.
  Result<std::shared_ptr<const void>> HoldMemory() const;

  // Causal attention of queries [row][head][key_dim] over all that the layer's span sees, into
  // outputs [row][head][value_dim]. Neighbouring heads share a KV head. The layer must be appended.
  Status Attend(int32_t layer, const InputTensor& queries, const OutputTensor& outputs,
                const AttendOptions& options = {});

  // Ends the step, once every layer is stored. Its tokens now count as computed, and full blocks
  // can be reused and go to the tiers.
  //
  // A sequence whose keys or values were NaN, infinite or past 65504 is left out, as by Abort, and
  // its outputs mean nothing. The others are committed all the same, the step ends, and the result
  // is kUnsupported; PagedCache::Length shows who has moved on. On a GPU, learning this waits for
  // the stream.
  Status Commit();

  // Ends the step as if it had never begun. Does nothing if it has ended.
  void Abort();

 private:
  friend class PagedCache;
  struct State;

  explicit PagedStep(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kvkeep
