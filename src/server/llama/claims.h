// Turns nodes of libllama's graph into ggml custom ops that run kvkeep's operations on ggml's
// threads, and verifies that they ran. Use it from one thread at a time.
//
// The first of a run of claimed nodes does the work of all, and ggml skips the others, so that its
// barrier does not follow each of ours.
//
// libllama runs a graph again if the next step has the same shape, and then its nodes are still
// claimed. So a claim lives until another graph's node takes its place in the order.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <deque>

#include "kvkeep/result.h"
#include "lib/attention/team.h"
#include "server/llama/operations.h"

namespace kvkeep {

class Claims {
 public:
  // Borrows `operations`. Every step has `cache_nodes` nodes that append or attend.
  Claims(Operations& operations, int32_t cache_nodes);
  Claims(const Claims&) = delete;
  Claims& operator=(const Claims&) = delete;

  void BeginStep();

  // Call it for every node, in order, before the graph runs.
  void Visit(ggml_tensor* node);

  // Fails unless all that had to be claimed was claimed, and ran.
  Status EndStep() const;

 private:
  struct Claim {
    Operation operation;
    float* output = nullptr;
    size_t index = 0;
    bool follows = false;  // Nothing of ggml's runs between the claim before and this one.
    bool uses_cache = false;
  };

  static void Run(ggml_tensor* node, int index, int count, void* self);

  kernels::Team team_;
  Operations& operations_;
  int32_t cache_nodes_;
  ggml_tensor custom_op_;     // A node that calls Run, to take `op` and `op_params` from.
  std::deque<Claim> claims_;  // In the graph's order. A claimed node's `extra` points at its own.

  // Of this step.
  size_t claimed_ = 0;
  bool after_claim_ = false;
  size_t ran_ = 0;
  int32_t cache_nodes_ran_ = 0;
  Status status_;
};

}  // namespace kvkeep
