// Well-known models, which can be planned by a short name with no network.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "lib/plan/model_spec.h"

namespace kvkeep::plan {

struct KnownModel {
  std::string_view name;
  std::string_view hub_name;
  // From its config.json.
  std::string_view model_type;
  int32_t layers, heads, kv_heads, hidden_size, intermediate_size, vocab_size, max_context;
  std::string_view other_fields;  // The members of a JSON object.

  std::string config() const;
};

std::span<const KnownModel> KnownModels();

// Letter case and punctuation do not matter: `Llama3_70B` is `llama-3-70b`. Null if there is none.
const KnownModel* FindKnownModel(std::string_view name);

ModelSpec SpecOf(const KnownModel& known);

}  // namespace kvkeep::plan
