// How a model's makers say that it should be sampled, for what a request leaves out. A GGUF has
// that in llama.cpp's `general.sampling.*` keys, and in `kvkeep.max_new_tokens`.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "server/llama/sampler.h"

struct llama_model;

namespace kvkeep {

struct GenerationDefaults {
  SamplingOptions sampling;
  int32_t max_tokens = std::numeric_limits<int32_t>::max();
  // For the log, as "name=value": what the model sets, by the request's names, and the keys that
  // are set aside because they are out of range or ask for a sampler that kvkeep lacks.
  std::vector<std::string> applied;
  std::vector<std::string> ignored;
};

GenerationDefaults ReadGenerationDefaults(const llama_model* model);

}  // namespace kvkeep
