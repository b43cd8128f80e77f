// Decides which nodes of a graph kvkeep computes, and makes their replacements: appending to and
// attending over the step's pages, recurrences, products, look-ups in packed weights, and row
// operations. It borrows all that it is given. Use it from one thread at a time, and never while an
// operation runs.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <span>
#include <vector>

#include "kvkeep/executor.h"
#include "lib/attention/kv_constants.h"
#include "lib/attention/paged_kv.h"
#include "lib/memory/buffer.h"
#include "server/llama/graph_info.h"
#include "server/llama/kv_calibration.h"
#include "server/llama/operation.h"
#include "server/llama/products.h"
#include "server/llama/recurrences.h"
#include "server/llama/row_operations.h"
#include "server/llama/tensors.h"
#include "server/llama/weight_store.h"

namespace kvkeep {

class Operations {
 public:
  Operations(const ModelInfo& info, const GraphInfo& graph, const WeightStore& weights,
             int32_t threads);

  // Operations, those made earlier too, then store KV as `layout` says, which has the groups of
  // the model's. Call it before the first step. Borrows `transforms`.
  void StoreAs(const Layout& layout, const kernels::KvTransforms& transforms);

  // Operations that are made from now on also feed `samples`, which they borrow.
  void SampleInto(KvSamples& samples) { samples_ = &samples; }

  std::span<const kernels::PagedLayer> layers() const { return layers_; }

  // Operations, those made earlier too, then work on this step's pages.
  void BeginStep(std::span<const StepSequence> step);

  // [sequence] Once `step` has run: an error for each whose keys, values or state overflowed.
  std::vector<Status> Overflows(std::span<const StepSequence> step) const;

  // The operation is empty for a node that is left to ggml. It borrows this object.
  Result<Operation> For(const ggml_tensor* node);

  // Whether one operation can stand for these nodes, as for the products of queries, keys and
  // values. It would write all their results at once.
  bool CanJoin(std::span<const ggml_tensor* const> nodes) const {
    return samples_ == nullptr && products_.Join(nodes).has_value();
  }
  Operation ForJoined(std::span<const ggml_tensor* const> nodes) {
    return products_.PrepareJoined(nodes);
  }

  // What the operation for one node, or for joined ones, will wait for from memory, if that is
  // known before the step.
  std::span<const std::byte> WeightsToReadAhead(std::span<const ggml_tensor* const> nodes) const;

  int64_t scratch_bytes() const {
    return products_.scratch_bytes() + std::ssize(attention_scratch_.bytes());
  }

 private:
  Result<Operation> Choose(const ggml_tensor* node);
  Result<Operation> Append(const ggml_tensor* node);
  Result<Operation> Attend(const ggml_tensor* node);
  Operation LookUp(const ggml_tensor* node) const;

  int32_t LayerOf(const ggml_tensor* cache) const;

  const ModelInfo& info_;
  const GraphInfo& graph_;
  const WeightStore& weights_;
  int32_t threads_;
  Products products_;
  RowOperations row_operations_;
  Recurrences recurrences_;
  std::vector<kernels::PagedLayer> layers_;
  KvSamples* samples_ = nullptr;
  kernels::Buffer attention_scratch_;
  std::vector<std::vector<kernels::PagedSequence>> sequences_;  // [layer group][sequence]
  std::vector<std::vector<kernels::PagedSequence>> wanted_;     // Their rows that want logits.
  int64_t rows_ = 0;
  std::vector<uint8_t> overflowed_;  // [row] As kernels::AppendKeys fills it in.
  int32_t attentions_made_ = 0;      // In this step.
};

}  // namespace kvkeep
