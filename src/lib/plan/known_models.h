// Well-known models, which can be planned by a short name with no network.
#pragma once

#include <span>
#include <string_view>

#include "lib/plan/model_spec.h"

namespace kvkeep::plan {

struct KnownModel {
  std::string_view name;
  std::string_view hub_name;
  std::string_view config;  // The sizes from its config.json.
};

std::span<const KnownModel> KnownModels();

// Letter case and punctuation do not matter: `Llama3_70B` is `llama-3-70b`. Null if there is none.
const KnownModel* FindKnownModel(std::string_view name);

ModelSpec SpecOf(const KnownModel& known);

}  // namespace kvkeep::plan
