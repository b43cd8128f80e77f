#include "plan/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "base/files.h"
#include "plan/config_fields.h"
#include "plan/layer_kinds.h"
#include "plan/parameters.h"

namespace kvkeep::plan {
namespace {

constexpr int64_t kMaxStateSize = 1 << 16;

// Python writes these three, which JSON lacks, and Mamba's configs have one. Each becomes a null
// of the same length where it can, so that an error's position stays true.
std::string WithoutPythonNumbers(std::string_view text) {
  std::string json;
  bool in_string = false;
  for (size_t at = 0; at < text.size();) {
    const std::string_view rest = text.substr(at);
    size_t length = in_string && rest.front() == '\\' ? 2 : 1;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && rest.starts_with(word)) length = word.size();
    }
    json += length > 2 ? fmt::format("{:{}}", "null", length) : rest.substr(0, length);
    in_string = in_string != (rest.front() == '"');
    at += length;
  }
  return json;
}

// A model of an unknown type is read as a plain transformer only if nothing suggests otherwise.
void RejectUnknownLayout(ConfigFields& config) {
  constexpr auto kSigns = std::to_array<std::string_view>({"mamba",
                                                           "ssm",
                                                           "state_size",
                                                           "linear_",
                                                           "hybrid",
                                                           "recurren",
                                                           "rwkv",
                                                           "conv",
                                                           "cross_att",
                                                           "index_",
                                                           "indexer",
                                                           "compress",
                                                           "attn_type",
                                                           "attention_type",
                                                           "attention_layers",
                                                           "attn_config",
                                                           "attention_config",
                                                           "block_config",
                                                           "block_type",
                                                           "layer_pattern",
                                                           "swa",
                                                           "window_size",
                                                           "local_att",
                                                           "global_",
                                                           "kv_shar",
                                                           "use_cla",
                                                           "loop",
                                                           "cycles",
                                                           "mem_len",
                                                           "kv_latent",
                                                           "per_layer",
                                                           "multi_query_",
                                                           "heads_per_layer"});
  if (config["is_encoder_decoder"].Bool() == true) {
    config["is_encoder_decoder"].Reject("is set, and only decoders can be planned",
                                        ErrorCode::kUnsupported);
  }
  if (config.family() != nullptr) return;
  for (const std::string& key : config.KeysInUse()) {
    if (std::ranges::none_of(kSigns, [&](auto sign) { return key.find(sign) != key.npos; })) {
      continue;
    }
    config.Reject(fmt::format("is of the model_type {:?}, whose layout is not known: it has {:?}",
                              config.model_type(), key.substr(0, 64)),
                  ErrorCode::kUnsupported);
  }
}

int64_t ReadKvHeads(ConfigFields& config, int64_t heads) {
  if (config["multi_query"].Bool() == true && config["new_decoder_architecture"].Bool() != true) {
    return 1;
  }
  const Field field = config["num_key_value_heads"];
  if (config.family() == nullptr && !field.present()) {
    field.Reject(fmt::format("is required, as the model_type {:?} is not known to have a default",
                             config.model_type()));
  }
  const int64_t kv_heads = field.Integer(1, kMaxHeads).value_or(heads);
  if (heads % kv_heads != 0) {
    field.Reject(fmt::format("is {}, which does not divide the {} heads", kv_heads, heads));
  }
  return kv_heads;
}

int64_t ReadHeadDim(ConfigFields& config, int64_t heads) {
  if (const auto dim = config.Count("head_dim", kMaxHeadDim)) return *dim;
  const int64_t width = config.RequiredCount("hidden_size", heads * kMaxHeadDim);
  if (width % heads != 0) {
    config["head_dim"].Reject(
        fmt::format("is required, as {} heads do not divide the hidden_size of {}", heads, width));
  }
  return width / heads;
}

LayerShape ReadShape(ConfigFields& config, int64_t heads) {
  if (const auto rank = config.Count("kv_lora_rank", kMaxHeadDim)) {
    const int64_t rope_dim = config.RequiredCount("qk_rope_head_dim", kMaxHeadDim, 0);
    return {.kv_heads = 1,
            .key_dim = static_cast<int32_t>(*rank + rope_dim),
            .value_dim = static_cast<int32_t>(*rank),
            .value_in_key = true};
  }
  const int64_t kv_heads = ReadKvHeads(config, heads);
  const int64_t dim = ReadHeadDim(config, heads);
  return {.kv_heads = static_cast<int32_t>(kv_heads),
          .key_dim = static_cast<int32_t>(dim),
          .value_dim = static_cast<int32_t>(config.Count("v_head_dim", kMaxHeadDim).value_or(dim))};
}

void Override(LayerShape& shape, const Field& kv_heads, const Field& head_dim) {
  shape.kv_heads = static_cast<int32_t>(kv_heads.Integer(1, kMaxHeads).value_or(shape.kv_heads));
  if (const auto dim = head_dim.Integer(1, kMaxHeadDim)) {
    shape.key_dim = shape.value_dim = static_cast<int32_t>(*dim);
  }
}

// Gemma 4's full layers have heads of their own, which a config gives in one of two ways.
void ApplyOverrides(ConfigFields& config, size_t layer, LayerKind kind, LayerShape& shape) {
  const Field by_layer = config["per_layer_config"];
  if (by_layer.present()) {
    for (size_t digits = 1; digits <= 4; ++digits) {
      const Field own = by_layer[fmt::format("{:0{}}", layer, digits)];
      own.RejectOtherKeys({"num_key_value_heads", "head_dim"});
      Override(shape, own["num_key_value_heads"], own["head_dim"]);
    }
  } else if (kind == LayerKind::kFull && config["global_head_dim"].present()) {
    const bool own_heads = config["attention_k_eq_v"].Bool() == true;
    Override(shape, config[own_heads ? "num_global_key_value_heads" : "num_key_value_heads"],
             config["global_head_dim"]);
  }
}

AttentionSpan ReadSpan(ConfigFields& config, LayerKind kind) {
  if (kind == LayerKind::kFull) return {};
  const bool slides = kind == LayerKind::kSliding;
  return {slides ? AttentionSpan::Kind::kSliding : AttentionSpan::Kind::kChunked,
          static_cast<int32_t>(
              config.RequiredCount(slides ? "sliding_window" : "attention_chunk_size", INT32_MAX))};
}

RecurrentShape ReadRecurrentShape(ConfigFields& config) {
  const auto size = [&](const char* key) { return config.RequiredCount(key, kMaxStateSize); };
  if (!config["mamba_d_state"].present()) {
    const int64_t key_dim = size("linear_key_head_dim");
    const int64_t values = size("linear_num_value_heads") * size("linear_value_head_dim");
    return {.conv_channels = 2 * size("linear_num_key_heads") * key_dim + values,
            .conv_kernel = size("linear_conv_kernel_dim"),
            .matrix_elements = values * key_dim};
  }
  const int64_t state = size("mamba_d_state");
  const int64_t inner = config["mamba_num_heads"].present()
                            ? size("mamba_num_heads") * size("mamba_head_dim")
                            : size("mamba_expand") * size("hidden_size");
  // Mamba 2 has groups, whose B and C go through the convolution too.
  const int64_t groups = config.Count("mamba_n_groups", kMaxStateSize).value_or(0);
  return {.conv_channels = inner + 2 * groups * state,
          .conv_kernel = size("mamba_d_conv"),
          .matrix_elements = inner * state};
}

// YaRN is often switched on by adding `rope_scaling` alone, with the old length left in place.
int32_t ReadMaxContext(ConfigFields& config) {
  auto tokens = static_cast<double>(config.Count("max_position_embeddings", INT64_MAX).value_or(0));
  const Field rope = config["rope_scaling"];
  if (rope["rope_type"].Equals(R"("yarn")") || rope["type"].Equals(R"("yarn")")) {
    tokens = std::max(
        tokens,
        rope["factor"].Number(0, 1e6).value_or(1) *
            rope["original_max_position_embeddings"].Number(1, kMaxContextTokens).value_or(0));
  }
  return static_cast<int32_t>(std::min<double>(tokens, kMaxContextTokens));
}

void ReadLayers(ConfigFields& config, const std::vector<LayerKind>& kinds, ModelSpec& model) {
  const LayerShape common = ReadShape(config, model.query_heads);
  // The last layers may read the KV of earlier ones.
  const size_t owners =
      kinds.size() - config.Count("num_kv_shared_layers", std::ssize(kinds) - 1, 0).value_or(0);
  for (size_t layer = 0; layer < owners; ++layer) {
    if (kinds[layer] == LayerKind::kRecurrent) {
      ++model.recurrent_layers;
      model.state_bytes += std::min(ReadRecurrentShape(config).bytes(), kMaxStateBytes + 1);
    } else if (kinds[layer] != LayerKind::kStateless) {
      LayerShape& shape = model.layers.emplace_back(common);
      shape.span = ReadSpan(config, kinds[layer]);
      ApplyOverrides(config, layer, kinds[layer], shape);
    }
  }
}

std::vector<std::string> NotesOn(const ConfigFields& config) {
  std::vector<std::string> notes;
  if (config.family() == nullptr) {
    notes.push_back(
        fmt::format("The model_type {:?} is not known, so the config's standard fields were taken "
                    "at their word.",
                    config.model_type()));
  }
  if (!config.defaults_used().empty()) {
    notes.push_back(fmt::format("Not in the config, and so as in transformers' {}: {}.",
                                config.model_type(), fmt::join(config.defaults_used(), ", ")));
  }
  if (config.is_nested()) {
    notes.emplace_back("Only the language model is counted, and no image or audio encoder.");
  }
  return notes;
}

}  // namespace

Result<ModelSpec> ParseConfig(std::string_view json_text) {
  const Result<Json> document = ParseJson(WithoutPythonNumbers(json_text), "The config");
  if (!document) return Fail(document.error());
  ConfigFields config(*document);
  RejectUnknownLayout(config);
  const std::vector<LayerKind> kinds = ReadLayerKinds(config);
  ModelSpec model{
      .architecture = config.model_type(),
      .query_heads = static_cast<int32_t>(config.RequiredCount("num_attention_heads", kMaxHeads)),
      .max_context = ReadMaxContext(config)};
  ReadLayers(config, kinds, model);
  if (const Status valid = config.status().and_then([&] { return CheckSpec(model); }); !valid) {
    return Fail(valid.error());
  }
  model.notes = NotesOn(config);
  model.weights = CountWeights(*document, model, kinds);
  return model;
}

Result<ModelSpec> ReadConfig(const std::filesystem::path& path) {
  std::error_code ignored;  // Reading reports it.
  const auto file = std::filesystem::is_directory(path, ignored) ? path / "config.json" : path;
  return ReadSmallFile(file, kMaxConfigBytes).and_then([&](const std::string& text) {
    return ParseConfig(text).map_error([&](Error error) {
      error.message = file.string() + ": " + error.message;
      return error;
    });
  });
}

}  // namespace kvkeep::plan
