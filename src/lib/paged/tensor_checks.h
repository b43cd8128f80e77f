// What a kernel takes on trust, checked before it runs.
#pragma once

#include <cstdint>

#include "kvkeep/layout.h"
#include "kvkeep/paged_step.h"

namespace kvkeep {

// What a step's tensors have to match in one layer.
struct TensorRules {
  const LayerShape& layer;
  int64_t rows;
  Location location;
};

Status CheckLayer(const Layout& layout, int32_t layer);

Status CheckQueries(const TensorRules& rules, const InputTensor& queries);

Status CheckAppend(const TensorRules& rules, const InputTensor& keys, const InputTensor& values);

Status CheckAttend(const TensorRules& rules, const InputTensor& queries,
                   const OutputTensor& outputs, const AttendOptions& options);

}  // namespace kvkeep
