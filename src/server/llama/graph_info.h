// Finds out what a model's graph stores and multiplies, by having libllama build it and running
// none of it. The result is an immutable value that points into the model.
#pragma once

#include <llama.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kvkeep/layout.h"
#include "kvkeep/result.h"

namespace kvkeep {

// Where one convolution or scan keeps its state.
struct StateSlot {
  int32_t layer = 0;         // Among the recurrent layers.
  int64_t offset_bytes = 0;  // Within that layer's state.
};

struct GraphInfo {
  // Those that store keys. Several attention nodes may read one of them.
  std::vector<LayerShape> layers;
  std::map<std::string, int32_t, std::less<>> layer_of_cache;  // By the name of libllama's tensor.
  std::vector<int64_t> state_bytes;                            // [recurrent layer] Of one sequence.
  std::vector<StateSlot> state_slots;  // [convolution or scan] In the graph's order.
  int32_t cache_nodes = 0;      // How many nodes append, attend, convolve or scan in every step.
  int32_t attention_nodes = 0;  // Those of them that attend.
  bool ends_with_attention = false;          // No convolution or scan follows the last of those.
  std::vector<const ggml_tensor*> matrices;  // The weights of products.
  std::map<const void*, int32_t> readers;    // How many nodes read a weight, by its data's address.
};

// Fails, with the reason, for a graph that uses its cache or its state in any way that kvkeep
// cannot replace.
Result<GraphInfo> InspectGraph(llama_model* model);

}  // namespace kvkeep
