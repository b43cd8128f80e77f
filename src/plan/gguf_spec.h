// Reads a model's shape from the metadata of its GGUF file, as llama.cpp would.
#pragma once

#include "json/json.h"
#include "kvkeep/result.h"
#include "plan/model_spec.h"

namespace kvkeep::plan {

// `metadata` is an object of the header's keys and values. The weights are left unknown.
Result<ModelSpec> SpecFromGguf(const Json& metadata);

}  // namespace kvkeep::plan
