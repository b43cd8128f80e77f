// A model's matrices, repacked for the tuned kernels where their type has one. Owns the packed
// copies. They are filled in one by one while the originals leave memory, so that the model is
// never there twice. After PackRest it is immutable, and safe to share between threads.
#pragma once

#include <ggml.h>

#include <span>
#include <unordered_map>
#include <vector>

#include "lib/memory/buffer.h"
#include "server/llama/graph_info.h"
#include "server/matmul/packed_weights.h"

namespace kvkeep {

class WeightStore {
 public:
  // Only sets memory aside. It borrows the model that `graph` points into.
  explicit WeightStore(const GraphInfo& graph);

  bool has_low_bit_weights() const;

  // One entry for each expert or head of `tensor`; none if it has no packed copy.
  std::span<const kernels::PackedWeights> Find(const ggml_tensor* tensor) const;

  // One of the nodes that read `tensor` uses the copy from now on, so this fills that in. Once all
  // of them do, the original is lost.
  void MoveReader(const ggml_tensor* tensor);

  void PackRest();

 private:
  struct Matrix {
    const ggml_tensor* original = nullptr;
    int32_t readers = 0;  // Of the original.
    int64_t offset_bytes = 0;
    std::vector<kernels::PackedWeights> slices;
    bool filled = false;
  };

  void Fill(Matrix& matrix);

  kernels::Buffer buffer_;
  // By the original's address, which tied input and output embeddings share.
  std::unordered_map<const void*, Matrix> matrices_;
};

// Gives the whole pages of `tensor` back to the system. Its contents are lost.
void ReleasePages(const ggml_tensor* tensor);

}  // namespace kvkeep
