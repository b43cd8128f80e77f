// The sizes of some published models, in the shape that each family's config.json has.
#pragma once

#include <string>
#include <string_view>

namespace kvkeep::plan {

inline constexpr std::string_view kLlama70b = R"({
  "model_type": "llama", "num_hidden_layers": 80, "num_attention_heads": 64,
  "num_key_value_heads": 8, "hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256,
  "max_position_embeddings": 8192, "rope_scaling": null, "torch_dtype": "bfloat16"})";

inline constexpr std::string_view kGemma27b = R"({
  "model_type": "gemma3",
  "vision_config": {"hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 27},
  "text_config": {"model_type": "gemma3_text", "head_dim": 128, "hidden_size": 5376,
    "intermediate_size": 21504, "num_attention_heads": 32, "num_hidden_layers": 62,
    "num_key_value_heads": 16, "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": 1024}})";

inline constexpr std::string_view kDeepSeek = R"({
  "model_type": "deepseek_v3", "num_hidden_layers": 61, "num_attention_heads": 128,
  "num_key_value_heads": 128, "hidden_size": 7168, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
  "qk_nope_head_dim": 128, "v_head_dim": 128, "num_nextn_predict_layers": 1})";

inline constexpr std::string_view kJamba = R"({
  "model_type": "jamba", "num_hidden_layers": 32, "num_attention_heads": 32,
  "num_key_value_heads": 8, "hidden_size": 4096, "attn_layer_period": 8, "attn_layer_offset": 4,
  "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "sliding_window": null})";

inline constexpr std::string_view kQwen3Next = R"({
  "model_type": "qwen3_next", "num_hidden_layers": 48, "num_attention_heads": 16,
  "num_key_value_heads": 2, "head_dim": 256, "hidden_size": 2048, "full_attention_interval": 4,
  "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16,
  "linear_num_value_heads": 32, "linear_value_head_dim": 128, "use_sliding_window": false})";

// Four layers of four heads of size 64. Of two equal keys, the one in `members` counts.
inline std::string Small(std::string_view model_type, std::string_view members = "") {
  return R"({"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2,
             "hidden_size": 256, "head_dim": 64, "model_type": ")" +
         std::string(model_type) + (members.empty() ? "\"" : "\", ") + std::string(members) + "}";
}

}  // namespace kvkeep::plan
