// What each layer of a config.json keeps from one token to the next, and its sizes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kvkeep/layout.h"
#include "lib/plan/config_fields.h"
#include "lib/plan/model_spec.h"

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

struct DecoderLayer {
  LayerKind kind = LayerKind::kFull;
  bool borrows_kv = false;  // It reads an earlier layer's, and stores none.

  // If it attends.
  int32_t query_heads = 0;
  LayerShape shape;
  int32_t index_heads = 0;  // Of the indexer that picks the tokens to attend to. 0 with none.
  int32_t index_dim = 0;
  int32_t compress_ratio = 1;  // Above 1, it also sees an entry for each so many earlier tokens.

  std::optional<RecurrentShape> state;  // If it is recurrent, as Falcon-H1's are while they attend.

  bool attends() const {
    return kind != LayerKind::kRecurrent && kind != LayerKind::kStateless &&
           kind != LayerKind::kExperts;
  }
  // A compressor that feeds an indexer makes each entry from two groups of tokens.
  int32_t compressor_groups() const { return index_dim > 0 ? 2 : 1; }
};

// Faults are left in `config`.
std::vector<DecoderLayer> ReadLayers(ConfigFields& config);

// Adds what the layer keeps from one token to the next.
void AddCaches(const DecoderLayer& layer, ModelSpec& model);

}  // namespace kvkeep::plan
