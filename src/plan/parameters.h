// Counts a model's weights from the sizes in its config.json. Biases and small vectors are left
// out.
#pragma once

#include <vector>

#include "json/json.h"
#include "kvkeep/result.h"
#include "plan/layer_kinds.h"
#include "plan/model_spec.h"

namespace kvkeep::plan {

// `model` and `kinds` were read from `document`.
Result<Weights> CountWeights(const Json& document, const ModelSpec& model,
                             const std::vector<LayerKind>& kinds);

}  // namespace kvkeep::plan
