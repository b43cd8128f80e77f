// Reads a model's shape from the metadata of its GGUF file, as llama.cpp would.
#pragma once

#include "kvkeep/result.h"
#include "lib/json/json.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::plan {

// `metadata` is an object of the header's keys and values. The weights are left unknown.
Result<ModelSpec> SpecFromGguf(const Json& metadata);

}  // namespace kvkeep::plan
