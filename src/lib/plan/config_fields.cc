#include "lib/plan/config_fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "lib/base/strings.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::plan {
namespace {

using enum WindowRule;
using enum FeedForward;

// An absent `num_key_value_heads` or `head_dim` follows from the other sizes, unless it is here.
constexpr auto kFamilies = std::to_array<Family>({
    {"llama", "", kEvery, kGated,
     R"("num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096,
        "intermediate_size": 11008, "vocab_size": 32000, "max_position_embeddings": 2048)"},
    {"granite granitemoe olmo olmo2 olmoe phi3 stablelm exaone internlm2 nemotron-nas nemotron_nas",
     ""},
    {"cohere", R"("tie_word_embeddings": true)"},
    {"cohere2",
     R"("sliding_window": 4096, "sliding_window_pattern": 4, "tie_word_embeddings": true)",
     kPattern},
    {"olmo3", R"("sliding_window": 4096, "sliding_window_pattern": 4)", kPattern},
    {"exaone4", R"("num_key_value_heads": 32, "sliding_window": 4096, "sliding_window_pattern": 4)",
     kPattern},
    {"mistral ministral", R"("num_key_value_heads": 8, "sliding_window": 4096)", kEvery, kGated,
     R"("num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096,
        "intermediate_size": 14336, "vocab_size": 32000, "max_position_embeddings": 131072)"},
    {"mixtral phimoe", R"("num_key_value_heads": 8)"},
    {"ministral3 seed_oss minimax_m2", R"("num_key_value_heads": 8, "head_dim": 128)"},
    {"minimax_m3 minimax_m3_vl minimax_m3_vl_text", R"("num_key_value_heads": 4, "head_dim": 128)"},
    {"step3p5 step3p7",
     R"("num_key_value_heads": 8, "head_dim": 128, "first_k_dense_replace": 3,
        "use_head_wise_attn_gate": true)"},
    {"mimo_v2 mimo_v2_flash",
     R"("num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "first_k_dense_replace": 1)"},
    {"glm glm4", R"("num_key_value_heads": 2, "head_dim": 128)"},
    {"glm4_moe glm4v_moe_text",
     R"("num_key_value_heads": 8, "first_k_dense_replace": 1, "n_shared_experts": 1)"},
    {"smollm3",
     R"("num_key_value_heads": 4, "use_sliding_window": false, "no_rope_layer_interval": 4,
        "tie_word_embeddings": true)",
     kWithoutRope},

    {"qwen2 mimo",
     R"("num_key_value_heads": 32, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 28)",
     kFromLayer, kGated,
     R"("num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096,
        "intermediate_size": 22016, "vocab_size": 151936, "max_position_embeddings": 32768)"},
    {"qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text",
     R"("num_key_value_heads": 8, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 80)",
     kFromLayer},
    {"qwen2_moe",
     R"("num_key_value_heads": 16, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 28)",
     kEvenBelowLayer},
    {"qwen3 qwen3_vl_text",
     R"("num_key_value_heads": 32, "head_dim": 128, "use_sliding_window": false,
        "sliding_window": 4096, "max_window_layers": 28)",
     kFromLayer},
    {"qwen3_moe",
     R"("num_key_value_heads": 4, "use_sliding_window": false, "sliding_window": 4096)"},
    {"qwen3_vl_moe_text", R"("num_key_value_heads": 16)"},
    {"qwen3_next qwen3_5_moe_text",
     R"("num_key_value_heads": 2, "head_dim": 256, "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32)"},
    {"qwen3_5_text",
     R"("num_key_value_heads": 4, "head_dim": 256, "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32)"},

    {"gemma", R"("num_key_value_heads": 16, "head_dim": 256, "tie_word_embeddings": true)", kEvery,
     kGated,
     R"("num_hidden_layers": 28, "num_attention_heads": 16, "hidden_size": 3072,
        "intermediate_size": 24576, "vocab_size": 256000, "max_position_embeddings": 8192)"},
    {"gemma2",
     R"("num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
        "sliding_window_pattern": 2, "tie_word_embeddings": true)",
     kPattern, kGated,
     R"("num_hidden_layers": 26, "num_attention_heads": 8, "hidden_size": 2304,
        "intermediate_size": 9216, "vocab_size": 256000, "max_position_embeddings": 8192)"},
    {"gemma3 gemma3_text",
     R"("num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
        "sliding_window_pattern": 6, "tie_word_embeddings": true)",
     kPattern, kGated,
     R"("num_hidden_layers": 26, "num_attention_heads": 8, "hidden_size": 2304,
        "intermediate_size": 9216, "vocab_size": 262208, "max_position_embeddings": 131072)"},
    {"gemma3n_text",
     R"("num_key_value_heads": 2, "head_dim": 256, "sliding_window": 512,
        "sliding_window_pattern": 5, "num_kv_shared_layers": 15)",
     kPattern, kUncounted},
    {"gemma4_text",
     R"("num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
        "sliding_window_pattern": 6, "tie_word_embeddings": true, "enable_moe_block": false,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144)",
     kPattern},
    {"gpt_oss",
     R"("num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
        "sliding_window_pattern": 2)",
     kPattern},
    {"llama4 llama4_text",
     R"("num_key_value_heads": 8, "head_dim": 128, "attention_chunk_size": 8192,
        "no_rope_layer_interval": 4, "n_shared_experts": 1)",
     kEvery, kGated,
     R"("num_hidden_layers": 48, "num_attention_heads": 40, "hidden_size": 5120,
        "intermediate_size": 8192, "intermediate_size_mlp": 16384, "num_local_experts": 16,
        "num_experts_per_tok": 1, "vocab_size": 202048, "max_position_embeddings": 131072)"},
    {"deepseek_v2 deepseek_v3 kimi_k2 glm4_moe_lite",
     R"("kv_lora_rank": 512, "qk_rope_head_dim": 64)"},
    {"deepseek_v32",
     R"("kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_n_heads": 64)"},
    {"glm_moe_dsa",
     R"("kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_n_heads": 32)"},
    {"deepseek_v4 deepseek_ref",
     R"("num_key_value_heads": 1, "head_dim": 512, "sliding_window": 128, "o_lora_rank": 1024,
        "index_head_dim": 128, "index_n_heads": 64)"},
    {"kimi_linear",
     R"("kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 1,
        "linear_head_dim": 128, "linear_num_heads": 32, "linear_conv_kernel_dim": 4)"},

    {"jamba",
     R"("num_key_value_heads": 8, "attn_layer_period": 8, "attn_layer_offset": 4,
        "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "expert_layer_period": 2,
        "expert_layer_offset": 1, "num_local_experts": 16, "num_experts_per_tok": 2)"},
    {"bamba",
     R"("num_key_value_heads": 8, "attn_layer_indices": [], "mamba_n_groups": 1,
        "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2)"},
    {"granitemoehybrid",
     R"("attn_layer_indices": [], "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4,
        "mamba_expand": 2, "num_local_experts": 8, "num_experts_per_tok": 2,
        "shared_expert_intermediate_size": 1024)"},
    {"falcon_h1",
     R"("num_key_value_heads": 8, "mamba_d_ssm": 1024, "mamba_n_groups": 1, "mamba_d_state": 256,
        "mamba_d_conv": 4, "mamba_expand": 2)"},
    {"lfm2",
     R"("num_key_value_heads": 8, "conv_L_cache": 3, "tie_word_embeddings": true,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256)"},
    {"lfm2_moe",
     R"("num_key_value_heads": 8, "conv_L_cache": 3, "tie_word_embeddings": true,
        "first_k_dense_replace": 2, "num_local_experts": 32, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792)"},
    {"mamba falcon_mamba",
     R"("mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "tie_word_embeddings": true)",
     kEvery, kOwnLayers},
    {"mamba2", R"("mamba_n_groups": 8, "mamba_d_state": 128, "mamba_d_conv": 4, "mamba_expand": 2)",
     kEvery, kOwnLayers},
    {"nemotron_h",
     R"("num_key_value_heads": 8, "head_dim": 128, "mamba_num_heads": 128, "mamba_head_dim": 64,
        "mamba_n_groups": 8, "mamba_d_state": 128, "mamba_d_conv": 4, "num_local_experts": 8,
        "num_experts_per_tok": 2)",
     kEvery, kOwnLayers},

    {"falcon", R"("multi_query": true, "tie_word_embeddings": true)", kEvery, kPlain},
    {"gpt_bigcode", R"("multi_query": true, "tie_word_embeddings": true)", kEvery, kPlain},
    {"gpt2 bloom opt", R"("tie_word_embeddings": true)", kEvery, kPlain},
    {"gptj gpt_neox codegen phi nemotron", "", kEvery, kPlain},
    {"starcoder2", R"("num_key_value_heads": 2, "tie_word_embeddings": true)", kEvery, kPlain},
});

// Null if it is not known.
const Family* FindFamily(std::string_view model_type) {
  if (model_type.find(' ') != std::string_view::npos) return nullptr;
  const std::string word = fmt::format(" {} ", model_type);
  for (const Family& family : kFamilies) {
    if (fmt::format(" {} ", family.model_types).find(word) != std::string::npos) return &family;
  }
  return nullptr;
}

// The name itself, and then what other families call the same thing.
std::vector<std::string_view> NamesOf(std::string_view key) {
  static const std::vector<std::vector<std::string_view>> kAliases = {
      {"num_hidden_layers", "n_layer", "n_layers", "num_layers"},
      {"num_attention_heads", "n_head", "n_heads"},
      {"num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "num_attention_groups"},
      {"swa_num_attention_heads", "num_sliding_attention_heads"},
      {"hidden_size", "n_embd", "n_embed", "d_model"},
      {"head_dim", "attention_head_dim", "kv_channels"},
      {"max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"},
      {"intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"},
      {"num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"},
      {"num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts",
       "moe_top_k"},
      {"n_shared_experts", "num_shared_experts"},
      {"intermediate_size_mlp", "dense_intermediate_size"},
      {"moe_intermediate_size", "expert_intermediate_size"},
      {"moe_latent_size", "routed_expert_hidden_size"},
      {"shared_expert_intermediate_size", "moe_shared_expert_intermediate_size",
       "shared_intermediate_size", "share_expert_dim"},
      {"num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"},
      {"dtype", "torch_dtype"},
      {"decoder_sparse_step", "interleave_moe_layer_step"},
      {"layer_types", "layers_block_type"},
      {"sliding_window_pattern", "_sliding_window_pattern"},
      {"attn_layer_indices", "full_attn_idxs"},
      {"first_k_dense_replace", "num_dense_layers"},
      {"tie_word_embeddings", "tie_embedding"},
      {"mamba_d_state", "ssm_state_size", "state_size"},
      {"mamba_expand", "expand"},
      {"mamba_dt_rank", "time_step_rank"},
      {"mamba_d_conv", "conv_kernel"},
      {"mamba_n_groups", "n_groups"},
      {"rope_scaling", "rope_parameters"}};
  const auto found = std::ranges::find(kAliases, key, [](const auto& names) { return names[0]; });
  return found != kAliases.end() ? *found : std::vector{key};
}

}  // namespace

ConfigFields::ConfigFields(const Json& document)
    : document_(&document), section_(&document), root_(document, "The config"), fields_(root_) {
  std::string model_type = root_["model_type"].String(256).value_or("");
  // A multimodal model has its language model's config inside its own, at any of these depths.
  for (const char* name : {"thinker_config", "text_config", "llm_config", "language_config"}) {
    if (!fields_[name].present()) continue;
    section_ = &section_->at(name);
    fields_ = fields_[name];
    model_type = fields_["model_type"].String(256).value_or(model_type);
  }
  model_type_ = ToLower(Trim(model_type));
  family_ = FindFamily(model_type_);
  std::string members(family_ != nullptr ? family_->defaults : "");
  if (family_ != nullptr && is_nested() && !family_->nested_defaults.empty()) {
    members += fmt::format("{}{}", members.empty() ? "" : ",", family_->nested_defaults);
  }
  defaults_ = std::make_shared<Json>(ParseJson("{" + members + "}").value());
}

Field ConfigFields::operator[](std::string_view key) {
  bool is_null = false;
  for (const std::string_view name : NamesOf(key)) {
    if (Field field = fields_[name]; field.present()) return field;
    is_null = is_null || section_->contains(name);
  }
  if (is_null || !defaults_->contains(key)) return fields_[key];
  defaults_used_.insert(fmt::format("{} = {}", key, ToText(defaults_->at(key))));
  return Field(*defaults_)[key];
}

std::set<int64_t> ConfigFields::LayerIndices(std::string_view key) {
  const Field list = (*this)[key];
  std::set<int64_t> indices;
  for (size_t i = 0, count = list.ArraySize(kMaxLayers); i < count; ++i) {
    indices.insert(list[i].Required().Integer(0, kMaxLayers).value_or(0));
  }
  return indices;
}

Field ConfigFields::OfLayer(std::string_view key, int64_t layer) {
  Field list = (*this)[key].Required();
  if (std::cmp_less(layer, list.ArraySize())) return list[layer].Required();
  list.Reject("is shorter than num_hidden_layers");
  return list;
}

std::vector<std::string> ConfigFields::KeysInUse() const {
  std::vector<std::string> keys;
  if (!section_->is_object()) return keys;
  for (const auto& [key, value] : section_->items()) {
    if (!value.empty() && value != false && value != 0) keys.push_back(key);
  }
  return keys;
}

}  // namespace kvkeep::plan
