// Weighs a model from its config: each matrix, in the format that the quantisation gives it.
#pragma once

#include <vector>

#include "lib/json/json.h"
#include "lib/plan/layers.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::plan {

// Sets the model's `weights`, `weight_notes` and `stated_kv_type`. `layers` were read from
// `config`, and `side_file` is as for ReadQuantisation.
void CountWeights(const Json& config, const Json& side_file,
                  const std::vector<DecoderLayer>& layers, ModelSpec& model);

}  // namespace kvkeep::plan
