// Turns nodes of libllama's graph into ggml custom ops that run kvkeep's operations, and verifies
// that they ran. ggml's one thread leads the team. Use it from one thread at a time.
//
// The first of a run of replaced nodes does the work of all, and ggml skips the others.
//
// libllama runs a graph again if the next step has the same shape, and then its nodes are still
// ours. So an op lives until another graph's node takes its place in the order.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <deque>

#include "kvkeep/result.h"
#include "lib/team/team.h"
#include "server/llama/operations.h"

namespace kvkeep {

class CustomOps {
 public:
  // Borrows `operations` and `team`. Every step has `cache_nodes` nodes that append, attend,
  // convolve or scan.
  CustomOps(Operations& operations, kernels::Team& team, int32_t cache_nodes);
  CustomOps(const CustomOps&) = delete;
  CustomOps& operator=(const CustomOps&) = delete;

  void BeginStep();

  // Call it for every node, in order, before the graph runs.
  void Visit(ggml_tensor* node);

  // Fails unless all that had to be replaced was replaced, and ran.
  Status EndStep() const;

 private:
  struct Op {
    Operation operation;
    float* output = nullptr;
    size_t index = 0;
    bool follows = false;  // Nothing of ggml's runs between the op before and this one.
    bool uses_cache = false;
  };

  static void Run(ggml_tensor* node, int index, int count, void* self);

  Operations& operations_;
  kernels::Team& team_;
  int32_t cache_nodes_;
  ggml_tensor custom_op_;  // A node that calls Run, to take `op` and `op_params` from.
  std::deque<Op> ops_;     // In the graph's order. A replaced node's `extra` points at its own.

  // Of this step.
  size_t replaced_ = 0;
  bool after_op_ = false;
  size_t ran_ = 0;
  int32_t cache_nodes_ran_ = 0;
  Status status_;
};

}  // namespace kvkeep
