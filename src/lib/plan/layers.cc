#include "lib/plan/layers.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>

#include "lib/base/strings.h"

namespace kvkeep::plan {
namespace {

constexpr int64_t kMaxStateSize = 1 << 16;
constexpr int64_t kMaxCompressRatio = 1 << 16;

// Falcon and StarCoder say `multi_query` for one KV head; later Falcons set it and do not mean it.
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
  // MLA stores one vector a token: the latent, which is also the value, and then the key's RoPE
  // part.
  if (const auto rank = config.Count("kv_lora_rank", kMaxHeadDim)) {
    const int64_t rope_dim = config.RequiredCount("qk_rope_head_dim", kMaxHeadDim, 0);
    return {.kv_heads = 1,
            .key_dim = static_cast<int32_t>(*rank + rope_dim),
            .value_dim = static_cast<int32_t>(*rank),
            .value_in_key = true};
  }
  const int64_t kv_heads = ReadKvHeads(config, heads);
  const int64_t dim = ReadHeadDim(config, heads);
  // DeepSeek-V4 has one vector as both key and value.
  const bool is_one_vector = config["o_lora_rank"].present();
  return {.kv_heads = static_cast<int32_t>(kv_heads),
          .key_dim = static_cast<int32_t>(dim),
          .value_dim = static_cast<int32_t>(config.Count("v_head_dim", kMaxHeadDim).value_or(dim)),
          .value_in_key = is_one_vector};
}

void Override(LayerShape& shape, const Field& kv_heads, const Field& head_dim) {
  shape.kv_heads = static_cast<int32_t>(kv_heads.Integer(1, kMaxHeads).value_or(shape.kv_heads));
  if (const auto dim = head_dim.Integer(1, kMaxHeadDim)) {
    shape.key_dim = shape.value_dim = static_cast<int32_t>(*dim);
  }
}

void OverrideQueryHeads(DecoderLayer& layer, const Field& heads) {
  layer.query_heads = static_cast<int32_t>(heads.Integer(1, kMaxHeads).value_or(layer.query_heads));
}

// MiMo and Step give the layers with a window heads of their own.
void ApplyWindowOverrides(ConfigFields& config, DecoderLayer& layer) {
  LayerShape& shape = layer.shape;
  if (config.model_type() == "mimo_v2_flash") shape.kv_heads *= 2;  // Unless it says otherwise.
  Override(shape, config["swa_num_key_value_heads"], config["swa_head_dim"]);
  shape.value_dim =
      static_cast<int32_t>(config.Count("swa_v_head_dim", kMaxHeadDim).value_or(shape.value_dim));
  OverrideQueryHeads(layer, config["swa_num_attention_heads"]);
  const Field other = config["attention_other_setting"];
  Override(shape, other["num_attention_groups"], other["head_dim"]);
  OverrideQueryHeads(layer, other["num_attention_heads"]);
}

// Gemma 4's full layers have heads of their own, which a config gives in one of two ways.
void ApplyOverrides(ConfigFields& config, int64_t index, DecoderLayer& layer) {
  LayerShape& shape = layer.shape;
  if (layer.kind == LayerKind::kSliding) ApplyWindowOverrides(config, layer);
  if (const Field by_layer = config["per_layer_config"]; by_layer.present()) {
    // The keys are layers' numbers, with any padding.
    for (size_t digits = 1; digits <= 4; ++digits) {
      const Field own = by_layer[fmt::format("{:0{}}", index, digits)];
      own.RejectOtherKeys({"num_attention_heads", "num_key_value_heads", "head_dim"});
      Override(shape, own["num_key_value_heads"], own["head_dim"]);
      OverrideQueryHeads(layer, own["num_attention_heads"]);
    }
  } else if (layer.kind == LayerKind::kFull && config["global_head_dim"].present()) {
    const bool own_heads = config["attention_k_eq_v"].Bool() == true;
    Override(shape, config[own_heads ? "num_global_key_value_heads" : "num_key_value_heads"],
             config["global_head_dim"]);
  } else if (config["block_configs"].present()) {
    const Field group = config.OfLayer("block_configs", index)["attention"]["n_heads_in_group"];
    shape.kv_heads = static_cast<int32_t>(
        layer.query_heads / group.Required().Integer(1, layer.query_heads).value_or(1));
  }
}

AttentionSpan ReadSpan(ConfigFields& config, LayerKind kind) {
  if (kind == LayerKind::kFull || kind == LayerKind::kIndexed) return {};
  const bool slides = kind != LayerKind::kChunked;
  return {slides ? AttentionSpan::Kind::kSliding : AttentionSpan::Kind::kChunked,
          static_cast<int32_t>(
              config.RequiredCount(slides ? "sliding_window" : "attention_chunk_size", INT32_MAX))};
}

// Kimi's delta attention, whose sizes a config has in one of two places.
RecurrentShape ReadDeltaAttentionShape(ConfigFields& config) {
  const auto size = [&](const char* nested_key, const char* key) {
    const auto nested = config["linear_attn_config"][nested_key].Integer(1, kMaxStateSize);
    return nested ? *nested : config.RequiredCount(key, kMaxStateSize);
  };
  const int64_t dim = size("head_dim", "linear_head_dim");
  const int64_t inner = size("num_heads", "linear_num_heads") * dim;
  return {.conv_channels = 3 * inner,
          .conv_kernel = size("short_conv_kernel_size", "linear_conv_kernel_dim"),
          .matrix_elements = inner * dim};
}

// Mamba's inner channels. Falcon-Mamba's config has an `expand` that it does not mean.
int64_t ReadMambaWidth(ConfigFields& config) {
  const auto size = [&](const char* key) { return config.RequiredCount(key, kMaxStateSize); };
  if (config["mamba_d_ssm"].present()) return size("mamba_d_ssm");
  if (config["mamba_num_heads"].present()) return size("mamba_num_heads") * size("mamba_head_dim");
  if (config.model_type().ends_with("mamba") && config["intermediate_size"].present()) {
    return size("intermediate_size");
  }
  return size("mamba_expand") * size("hidden_size");
}

// Gated DeltaNet convolves its queries, keys and values, and keeps a key-by-value matrix for each
// value head. Mamba convolves its inner channels, and keeps `state` numbers for each.
RecurrentShape ReadRecurrentShape(ConfigFields& config) {
  if (config.model_type() == "kimi_linear") return ReadDeltaAttentionShape(config);
  const auto size = [&](const char* key) { return config.RequiredCount(key, kMaxStateSize); };
  if (config["conv_L_cache"].present()) return {size("hidden_size"), size("conv_L_cache")};
  if (!config["mamba_d_state"].present()) {
    const int64_t key_dim = size("linear_key_head_dim");
    const int64_t values = size("linear_num_value_heads") * size("linear_value_head_dim");
    return {.conv_channels = 2 * size("linear_num_key_heads") * key_dim + values,
            .conv_kernel = size("linear_conv_kernel_dim"),
            .matrix_elements = values * key_dim};
  }
  const int64_t state = size("mamba_d_state");
  const int64_t inner = ReadMambaWidth(config);
  // Mamba 2 has groups, whose B and C go through the convolution too.
  const int64_t groups = config.Count("mamba_n_groups", kMaxStateSize).value_or(0);
  return {.conv_channels = inner + 2 * groups * state,
          .conv_kernel = size("mamba_d_conv"),
          .matrix_elements = inner * state};
}

// Whether the layer takes the tokens that an earlier one picked, and so has no indexer.
bool SharesIndex(ConfigFields& config, int64_t layer) {
  if (config["indexer_types"].present()) {
    return ToLower(config.OfLayer("indexer_types", layer).String().value_or("")) == "shared";
  }
  if (const auto letters = config["index_topk_pattern"].String(kMaxLayers)) {
    return layer < std::ssize(*letters) && (*letters)[layer] == 'S';
  }
  const int64_t period = config.Count("index_topk_freq", kMaxLayers, 0).value_or(1);
  const int64_t offset = config.Count("index_skip_topk_offset", kMaxLayers, 0).value_or(2);
  return period > 1 && std::max<int64_t>(layer - offset + 1, 0) % period != 0;
}

// Sets the layer's compression and its indexer, if it has them.
void ReadSparseAttention(ConfigFields& config, int64_t index, DecoderLayer& layer) {
  using enum LayerKind;
  if (layer.kind == kCompressed || layer.kind == kCompressedIndexed) {
    const bool is_indexed = layer.kind == kCompressedIndexed;
    const Field ratio = config["compress_ratios"].present()
                            ? config.OfLayer("compress_ratios", index)
                            : config["compress_rates"][is_indexed ? "compressed_sparse_attention"
                                                                  : "heavily_compressed_attention"];
    layer.compress_ratio =
        static_cast<int32_t>(ratio.Integer(2, kMaxCompressRatio).value_or(is_indexed ? 4 : 128));
  }
  // With a latent, every layer is sparse if the model has an indexer at all.
  const bool is_sparse =
      layer.kind == kIndexed || layer.kind == kCompressedIndexed ||
      (layer.kind == kFull && layer.shape.value_in_key && config["index_head_dim"].present());
  if (!is_sparse || SharesIndex(config, index)) return;
  const auto size = [&](const char* nested_key, const char* key) {
    const auto nested = config["sparse_attention_config"][nested_key].Integer(1, kMaxHeadDim);
    return static_cast<int32_t>(nested ? *nested : config.RequiredCount(key, kMaxHeadDim));
  };
  layer.index_dim = size("sparse_index_dim", "index_head_dim");
  layer.index_heads = size("sparse_num_index_heads", "index_n_heads");
}

}  // namespace

std::vector<DecoderLayer> ReadLayers(ConfigFields& config) {
  const std::vector<LayerKind> kinds = ReadLayerKinds(config);
  // The last layers may read the KV of earlier ones.
  const int64_t count = std::ssize(kinds);
  const int64_t owners = count - config.Count("num_kv_shared_layers", count - 1, 0).value_or(0);
  std::vector<DecoderLayer> layers;
  for (int64_t index = 0; index < count; ++index) {
    DecoderLayer& layer = layers.emplace_back();
    layer.kind = kinds[index];
    layer.borrows_kv = index >= owners;
    if (layer.kind == LayerKind::kRecurrent || config.model_type() == "falcon_h1") {
      layer.state = ReadRecurrentShape(config);
    }
    if (!layer.attends()) continue;
    const int64_t heads = config.RequiredCount("num_attention_heads", kMaxHeads);
    layer.query_heads = static_cast<int32_t>(heads);
    layer.shape = ReadShape(config, heads);
    layer.shape.span = ReadSpan(config, layer.kind);
    ApplyOverrides(config, index, layer);
    ReadSparseAttention(config, index, layer);
  }
  return layers;
}

void AddCaches(const DecoderLayer& layer, ModelSpec& model) {
  if (layer.borrows_kv) return;
  if (layer.state && layer.state->bytes() > 0) model.state_bytes.push_back(layer.state->bytes());
  if (!layer.attends()) return;
  model.layers.push_back(layer.shape);
  const auto add_side_cache = [&](int32_t dim, bool is_index) {
    // A compressor keeps an FP32 value and score for the tokens of the entry that it is making.
    const int64_t groups = layer.compress_ratio > 1 ? layer.compressor_groups() : 0;
    model.side_caches.push_back(
        {.dim = dim,
         .tokens = layer.compress_ratio,
         .is_index = is_index,
         .state_bytes = groups * layer.compress_ratio * groups * dim * 2 * 4});
  };
  if (layer.compress_ratio > 1) add_side_cache(layer.shape.key_dim, false);
  if (layer.index_dim > 0) add_side_cache(layer.index_dim, true);
}

}  // namespace kvkeep::plan
