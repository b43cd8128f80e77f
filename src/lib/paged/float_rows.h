// The CPU's kernels compute in 32-bit floats. They use such tensors where they lie, and 16-bit ones
// through a buffer.
#pragma once

#include <vector>

#include "kvkeep/tensor.h"
#include "lib/attention/paged_kv.h"

namespace kvkeep {

kernels::HeadsView<const float> ReadAsFloats(const InputTensor& tensor, std::vector<float>& buffer);

// Where a kernel is to write. Call RoundInto when it has.
kernels::HeadsView<float> FloatsFor(const OutputTensor& tensor, std::vector<float>& buffer);
void RoundInto(const OutputTensor& tensor, const std::vector<float>& buffer);

}  // namespace kvkeep
