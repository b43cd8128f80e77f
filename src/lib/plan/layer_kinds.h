// What each layer of a config.json keeps from one token to the next.
#pragma once

#include <vector>

#include "lib/plan/config_fields.h"

namespace kvkeep::plan {

enum class LayerKind {
  kFull,
  kSliding,
  kChunked,
  kIndexed,            // Keeps every token, and attends to those that an indexer picks.
  kCompressed,         // A window, and one entry for each group of earlier tokens.
  kCompressedIndexed,  // The same, with an indexer that picks among the entries.
  kRecurrent,
  kStateless,  // Has only a feed-forward part.
  kExperts,    // The same, of experts.
};

// One for each layer. Faults are left in `config`.
std::vector<LayerKind> ReadLayerKinds(ConfigFields& config);

}  // namespace kvkeep::plan
