#include "lib/plan/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "lib/base/files.h"
#include "lib/plan/checkpoint.h"
#include "lib/plan/config_fields.h"
#include "lib/plan/layers.h"
#include "lib/plan/quantisation.h"
#include "lib/plan/weights.h"

namespace kvkeep::plan {
namespace {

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
    if (length > 2) {
      json += fmt::format("{:{}}", "null", length);
    } else {
      json += rest.substr(0, length);
    }
    in_string = in_string != (rest.front() == '"');
    at += length;
  }
  return json;
}

// A model of an unknown type is read as a plain transformer only if nothing suggests otherwise.
void RejectUnknownLayout(ConfigFields& config) {
  // Parts of keys that other families use for state, windows or shared KV, all of which change the
  // size.
  // clang-format off
  constexpr auto kSigns = std::to_array<std::string_view>({
      "mamba", "ssm", "state_size", "linear_", "hybrid", "recurren", "rwkv", "conv", "cross_att",
      "index_", "indexer", "o_lora", "compress", "attn_type", "attention_type", "attention_layers",
      "attn_config", "attention_config", "block_config", "block_type", "layer_pattern", "swa",
      "window_size", "local_att", "global_", "kv_shar", "use_cla", "loop", "cycles", "mem_len",
      "kv_latent", "per_layer", "multi_query_", "heads_per_layer"});
  // clang-format on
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
  return notes;
}

// A fault in the KV's shape fails the read. One in the weights is only kept in the spec, since a
// plan with no cards does not need them.
Result<ModelSpec> SpecFromConfig(const Json& document, const Json& side_file) {
  ConfigFields config(document);
  RejectUnknownLayout(config);
  const std::vector<DecoderLayer> layers = ReadLayers(config);
  ModelSpec model{.architecture = config.model_type(),
                  .max_context = ReadMaxContext(config),
                  .is_quantised = IsQuantised(document, side_file),
                  .is_float16 = ConfigFields(document)["dtype"].String() == "float16"};
  for (const DecoderLayer& layer : layers) AddCaches(layer, model);
  if (!model.layers.empty()) {
    model.query_heads =
        static_cast<int32_t>(config.RequiredCount("num_attention_heads", kMaxHeads));
  }
  if (const Status valid = config.status().and_then([&] { return CheckSpec(model); }); !valid) {
    return Fail(valid.error());
  }
  model.notes = NotesOn(config);
  CountWeights(document, side_file, layers, model);
  return model;
}

Result<Json> ParseConfigJson(std::string_view text) {
  return ParseJson(WithoutPythonNumbers(text), "The config");
}

tl::unexpected<Error> FailIn(const std::filesystem::path& file, Error error) {
  error.message = file.string() + ": " + error.message;
  return Fail(std::move(error));
}

Result<Json> ReadConfigJson(const std::filesystem::path& file) {
  return ReadSmallFile(file, kMaxConfigBytes).and_then([&](const auto& text) -> Result<Json> {
    Result<Json> document = ParseConfigJson(text);
    if (!document) return FailIn(file, document.error());
    return document;
  });
}

// Null if the folder has none.
Result<Json> ReadSideFile(const std::filesystem::path& folder) {
  for (const std::string_view name : kQuantisationFiles) {
    std::error_code ignored;  // Reading reports it, and a link that leads nowhere.
    if (std::filesystem::exists(std::filesystem::symlink_status(folder / name, ignored))) {
      return ReadConfigJson(folder / name);
    }
  }
  return Json();
}

}  // namespace

Result<ModelSpec> ParseConfig(std::string_view json_text) {
  return ParseConfigJson(json_text).and_then(
      [](const Json& document) { return SpecFromConfig(document, Json()); });
}

Result<ModelSpec> ReadConfig(const std::filesystem::path& path) {
  std::error_code ignored;  // Reading reports it.
  const auto file = std::filesystem::is_directory(path, ignored) ? path / "config.json" : path;
  const Result<Json> document = ReadConfigJson(file);
  if (!document) return Fail(document.error());
  // Under another name, it need not describe the checkpoint in its folder.
  const bool has_checkpoint = file.filename() == "config.json";
  const Result<Json> side_file = has_checkpoint ? ReadSideFile(file.parent_path()) : Json();
  if (!side_file) return Fail(side_file.error());
  Result<ModelSpec> model = SpecFromConfig(*document, *side_file);
  if (!model) return FailIn(file, model.error());
  if (has_checkpoint) {
    const bool is_fp32 =
        ConfigFields(*document)["dtype"].String() == "float32" && !model->is_quantised;
    WeighCheckpoint(file.parent_path(), is_fp32, *model);
  }
  return model;
}

}  // namespace kvkeep::plan
