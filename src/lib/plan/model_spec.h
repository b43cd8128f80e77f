// What a plan needs to know of a model, whether it came from a config.json or a GGUF header. A
// plain value.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/layout.h"
#include "kvkeep/result.h"

namespace kvkeep::plan {

// With these, no size of one sequence can overflow.
inline constexpr int32_t kMaxLayers = 1024;
inline constexpr int32_t kMaxHeads = 1024;
inline constexpr int32_t kMaxHeadDim = 8192;
inline constexpr int32_t kMaxContextTokens = 1 << 27;
inline constexpr int64_t kMaxBytesPerToken = 1 << 26;
inline constexpr int64_t kMaxSideBytesPerToken = 1 << 20;

struct Weights {
  int64_t parameters = 0;
  int64_t active_parameters = 0;  // Those that one token is multiplied with.
  int64_t bytes = 0;              // As the model is published. 0 if that cannot be told.
};

// What a layer of sparse attention stores beside its keys and values: one vector for each so many
// tokens of the whole context. Every card holds a copy.
struct SideCache {
  int32_t dim = 0;
  int32_t tokens = 1;
  bool is_index = false;    // An indexer's keys, and not compressed KV.
  int64_t state_bytes = 0;  // Of the compressor that makes the entries, for one sequence, in FP32.

  // Of one entry.
  LayerShape shape(KvFormat format = {}) const {
    return {
        .kv_heads = 1, .key_dim = dim, .value_dim = dim, .value_in_key = true, .format = format};
  }
};

struct ModelSpec {
  std::string architecture;        // May be empty.
  int32_t query_heads = 0;         // 0 if no layer attends.
  std::vector<LayerShape> layers;  // Those that store keys and values, at 16 bits.
  std::vector<SideCache> side_caches;
  std::vector<int64_t> state_bytes;  // [recurrent layer], for one sequence, in FP32.
  int32_t max_context = 0;           // 0 if the model states none.
  // An error says why they cannot be counted, which matters only to a plan that has hardware.
  Result<Weights> weights = Fail(ErrorCode::kUnsupported, "the weights are not known");
  std::vector<std::string> notes;  // What was taken from elsewhere than the model's own file.
  // Weighed from the checkpoint, where that is at hand. It wins over what `weights` has counted.
  std::optional<int64_t> checkpoint_bytes;
  std::vector<std::string> weight_notes;  // How the size of the weights was found.
  std::string stated_kv_type;             // Such as "fp8", if the checkpoint asks for one.
  // What a server would have to load.
  bool is_gguf = false;
  bool is_quantised = false;  // Of a config. A GGUF header does not say.
  bool is_float16 = false;    // The checkpoint's type, where most have bfloat16.

  bool is_recurrent() const { return !state_bytes.empty(); }  // In any of its layers.
  bool stores_latent() const { return !layers.empty() && layers.front().value_in_key; }
};

// The FP32 state of one recurrent layer: the inputs that its convolution still needs, and its
// matrix, which a short convolution lacks.
struct RecurrentShape {
  int64_t conv_channels = 0;
  int64_t conv_kernel = 1;
  int64_t matrix_elements = 0;

  int64_t bytes() const { return 4 * (conv_channels * (conv_kernel - 1) + matrix_elements); }
};

// Refuses a model that keeps nothing, or one beyond the limits above.
Status CheckSpec(const ModelSpec& model);

// Such as "80 layers of 8 KV heads of size 128 (GQA)", with a line for each kind of layer.
std::vector<std::string> DescribeLayers(const ModelSpec& model);

// For the names of models, cards and types, which people spell in many ways: in lower case, with no
// spaces, hyphens or underscores.
std::string LooseName(std::string_view name);

}  // namespace kvkeep::plan
