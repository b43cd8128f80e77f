// A caller's tensors on their way to a kernel: the checks of what it takes on trust, and the floats
// that the CPU's kernels compute in.
#pragma once

#include <cstdint>
#include <vector>

#include "kvkeep/layout.h"
#include "kvkeep/paged_step.h"
#include "lib/attention/paged_kv.h"

namespace kvkeep {

// What a step's tensors have to match in one layer.
struct TensorRules {
  const LayerShape& layer;
  int64_t rows;
  Location location;
};

Status CheckLayer(const Layout& layout, int32_t layer);
Status CheckStateLayer(const Layout& layout, int32_t state_layer);

Status CheckQueries(const TensorRules& rules, const InputTensor& queries);

Status CheckAppend(const TensorRules& rules, const InputTensor& keys, const InputTensor& values);

Status CheckAttend(const TensorRules& rules, const InputTensor& queries,
                   const OutputTensor& outputs, const AttendOptions& options);

// 32-bit tensors are used where they lie, and 16-bit ones through `buffer`.
kernels::HeadsView<const float> ReadAsFloats(const InputTensor& tensor, std::vector<float>& buffer);

// Where a kernel is to write. Call RoundInto when it has.
kernels::HeadsView<float> FloatsFor(const OutputTensor& tensor, std::vector<float>& buffer);
void RoundInto(const OutputTensor& tensor, const std::vector<float>& buffer);

}  // namespace kvkeep
