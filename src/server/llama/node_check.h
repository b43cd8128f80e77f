// Compares kvkeep's operations with ggml's own, node by node and on identical inputs. Logits cannot
// be compared instead: on quantised weights, two correct sets of kernels drift apart by several
// percent. It borrows all that it is given, and serves one step. ggml reads the original
// matrices and kvkeep the packed ones, so this is also where the one gives way to the other.
#pragma once

#include <ggml.h>

#include <map>
#include <vector>

#include "kvkeep/result.h"
#include "server/llama/operations.h"
#include "server/llama/weight_store.h"

namespace kvkeep {

class NodeCheck {
 public:
  NodeCheck(Operations& operations, WeightStore& weights)
      : operations_(operations), weights_(weights) {}

  // The two halves of a StepContext::Observer. The graph runs on ggml's kernels throughout.
  bool Before(ggml_tensor* node);
  void After(ggml_tensor* node);

  // Call it after the step. Names the first node that differed.
  Status Finish();

 private:
  Result<Operation> OperationFor(ggml_tensor* node);

  Operations& operations_;
  WeightStore& weights_;
  Operation pending_;
  // The pending node may overwrite an input, so ggml computes it here, and it is moved afterwards.
  std::vector<float> expected_;
  void* destination_ = nullptr;
  // What kvkeep makes of each convolution's CONCAT, which ggml has in another order.
  std::map<const ggml_tensor*, std::vector<float>> staged_;
  Status status_;
};

}  // namespace kvkeep
