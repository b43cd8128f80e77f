// The replacements of the convolutions and scans in state_nodes.h. libllama takes a step's rows for
// one sequence; these know whose each row is, and keep each sequence's state in its own pages. It
// borrows all that it is given. Use it from one thread at a time, and never while an operation
// runs.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <span>
#include <vector>

#include "kvkeep/executor.h"
#include "server/llama/graph_info.h"
#include "server/llama/operation.h"
#include "server/llama/tensors.h"
#include "server/scan/scan.h"

namespace kvkeep {

class Recurrences {
 public:
  Recurrences(const Layout& layout, std::span<const StateSlot> slots)
      : layout_(layout), slots_(slots), sequences_(slots.size()) {}

  // Operations, those made earlier too, then work on this step's states.
  void BeginStep(std::span<const StepSequence> step);

  // For each recurrence and each convolution's CONCAT, in the graph's order. The operation borrows
  // `node` and this object.
  Result<Operation> For(const ggml_tensor* node);

  // Once the step has run: an error if this sequence of it has a state that is not finite.
  Status SequenceStatus(size_t index) const;

 private:
  using Sequences = std::span<const kernels::ScanSequence>;

  struct Positions {
    int32_t first = 0;
    int32_t overflow = INT32_MAX;  // The first at which a recurrence gave no number.
  };

  template <typename Call>
  Operation Bind(const Call& call, void (*kernel)(const Call&, kernels::Team&));
  void FindOverflows(Sequences sequences, const float* outputs, int64_t row_floats,
                     kernels::Team& team);

  const Layout& layout_;
  std::span<const StateSlot> slots_;
  std::vector<std::vector<kernels::ScanSequence>> sequences_;  // [slot][sequence]
  std::vector<Positions> positions_;                           // [sequence]
  int64_t rows_ = 0;
  size_t slots_used_ = 0;  // In this step.
};

}  // namespace kvkeep
