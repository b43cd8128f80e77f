#include "lib/plan/known_models.h"

#include <array>

#include "lib/plan/config.h"
#include "lib/plan/loose_name.h"

namespace kvkeep::plan {
namespace {

constexpr auto kKnownModels = std::to_array<KnownModel>({
    {"llama-2-7b", "meta-llama/Llama-2-7b-chat-hf",
     R"({"model_type": "llama", "num_hidden_layers": 32, "num_attention_heads": 32,
         "num_key_value_heads": 32, "hidden_size": 4096, "intermediate_size": 11008,
         "vocab_size": 32000, "max_position_embeddings": 4096})"},
    {"llama-2-13b", "meta-llama/Llama-2-13b-chat-hf",
     R"({"model_type": "llama", "num_hidden_layers": 40, "num_attention_heads": 40,
         "num_key_value_heads": 40, "hidden_size": 5120, "intermediate_size": 13824,
         "vocab_size": 32000, "max_position_embeddings": 4096})"},
    {"llama-2-70b", "meta-llama/Llama-2-70b-chat-hf",
     R"({"model_type": "llama", "num_hidden_layers": 80, "num_attention_heads": 64,
         "num_key_value_heads": 8, "hidden_size": 8192, "intermediate_size": 28672,
         "vocab_size": 32000, "max_position_embeddings": 4096})"},
    {"llama-3-8b", "meta-llama/Meta-Llama-3-8B-Instruct",
     R"({"model_type": "llama", "num_hidden_layers": 32, "num_attention_heads": 32,
         "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 14336,
         "vocab_size": 128256, "max_position_embeddings": 8192})"},
    {"llama-3-70b", "meta-llama/Meta-Llama-3-70B-Instruct",
     R"({"model_type": "llama", "num_hidden_layers": 80, "num_attention_heads": 64,
         "num_key_value_heads": 8, "hidden_size": 8192, "intermediate_size": 28672,
         "vocab_size": 128256, "max_position_embeddings": 8192})"},
    {"llama-3.1-8b", "meta-llama/Llama-3.1-8B-Instruct",
     R"({"model_type": "llama", "num_hidden_layers": 32, "num_attention_heads": 32,
         "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 14336,
         "vocab_size": 128256, "max_position_embeddings": 131072})"},
    {"llama-3.1-70b", "meta-llama/Llama-3.1-70B-Instruct",
     R"({"model_type": "llama", "num_hidden_layers": 80, "num_attention_heads": 64,
         "num_key_value_heads": 8, "hidden_size": 8192, "intermediate_size": 28672,
         "vocab_size": 128256, "max_position_embeddings": 131072})"},
    {"llama-3.1-405b", "meta-llama/Llama-3.1-405B-Instruct",
     R"({"model_type": "llama", "num_hidden_layers": 126, "num_attention_heads": 128,
         "num_key_value_heads": 8, "hidden_size": 16384, "intermediate_size": 53248,
         "vocab_size": 128256, "max_position_embeddings": 131072})"},
    {"llama-3.3-70b", "meta-llama/Llama-3.3-70B-Instruct",
     R"({"model_type": "llama", "num_hidden_layers": 80, "num_attention_heads": 64,
         "num_key_value_heads": 8, "hidden_size": 8192, "intermediate_size": 28672,
         "vocab_size": 128256, "max_position_embeddings": 131072})"},
    {"llama-4-scout", "meta-llama/Llama-4-Scout-17B-16E-Instruct",
     R"({"model_type": "llama4_text", "num_hidden_layers": 48, "num_attention_heads": 40,
         "num_key_value_heads": 8, "hidden_size": 5120, "intermediate_size": 8192,
         "vocab_size": 202048, "max_position_embeddings": 10485760, "head_dim": 128,
         "attention_chunk_size": 8192, "no_rope_layer_interval": 4, "num_local_experts": 16,
         "num_experts_per_tok": 1})"},
    {"mistral-7b", "mistralai/Mistral-7B-Instruct-v0.3",
     R"({"model_type": "mistral", "num_hidden_layers": 32, "num_attention_heads": 32,
         "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 14336,
         "vocab_size": 32768, "max_position_embeddings": 32768, "sliding_window": null})"},
    {"mixtral-8x7b", "mistralai/Mixtral-8x7B-Instruct-v0.1",
     R"({"model_type": "mixtral", "num_hidden_layers": 32, "num_attention_heads": 32,
         "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 14336,
         "vocab_size": 32000, "max_position_embeddings": 32768, "num_local_experts": 8,
         "num_experts_per_tok": 2})"},
    {"qwen2.5-7b", "Qwen/Qwen2.5-7B-Instruct",
     R"({"model_type": "qwen2", "num_hidden_layers": 28, "num_attention_heads": 28,
         "num_key_value_heads": 4, "hidden_size": 3584, "intermediate_size": 18944,
         "vocab_size": 152064, "max_position_embeddings": 32768})"},
    {"qwen2.5-72b", "Qwen/Qwen2.5-72B-Instruct",
     R"({"model_type": "qwen2", "num_hidden_layers": 80, "num_attention_heads": 64,
         "num_key_value_heads": 8, "hidden_size": 8192, "intermediate_size": 29568,
         "vocab_size": 152064, "max_position_embeddings": 32768})"},
    {"qwen3-0.6b", "Qwen/Qwen3-0.6B",
     R"({"model_type": "qwen3", "num_hidden_layers": 28, "num_attention_heads": 16,
         "num_key_value_heads": 8, "hidden_size": 1024, "intermediate_size": 3072,
         "vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128,
         "tie_word_embeddings": true})"},
    {"qwen3-8b", "Qwen/Qwen3-8B",
     R"({"model_type": "qwen3", "num_hidden_layers": 36, "num_attention_heads": 32,
         "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 12288,
         "vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128})"},
    {"qwen3-32b", "Qwen/Qwen3-32B",
     R"({"model_type": "qwen3", "num_hidden_layers": 64, "num_attention_heads": 64,
         "num_key_value_heads": 8, "hidden_size": 5120, "intermediate_size": 25600,
         "vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128})"},
    {"qwen3-next-80b", "Qwen/Qwen3-Next-80B-A3B-Instruct",
     R"({"model_type": "qwen3_next", "num_hidden_layers": 48, "num_attention_heads": 16,
         "num_key_value_heads": 2, "hidden_size": 2048, "intermediate_size": 5120,
         "vocab_size": 151936, "max_position_embeddings": 262144, "num_experts": 512,
         "num_experts_per_tok": 10, "moe_intermediate_size": 512,
         "shared_expert_intermediate_size": 512})"},
    {"gemma-3-27b", "google/gemma-3-27b-it",
     R"({"model_type": "gemma3_text", "num_hidden_layers": 62, "num_attention_heads": 32,
         "num_key_value_heads": 16, "hidden_size": 5376, "intermediate_size": 21504,
         "vocab_size": 262208, "max_position_embeddings": 131072, "head_dim": 128,
         "sliding_window": 1024})"},
    {"gpt-oss-20b", "openai/gpt-oss-20b",
     R"({"model_type": "gpt_oss", "num_hidden_layers": 24, "num_attention_heads": 64,
         "num_key_value_heads": 8, "hidden_size": 2880, "intermediate_size": 2880,
         "vocab_size": 201088, "max_position_embeddings": 131072, "num_local_experts": 32,
         "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}})"},
    {"gpt-oss-120b", "openai/gpt-oss-120b",
     R"({"model_type": "gpt_oss", "num_hidden_layers": 36, "num_attention_heads": 64,
         "num_key_value_heads": 8, "hidden_size": 2880, "intermediate_size": 2880,
         "vocab_size": 201088, "max_position_embeddings": 131072, "num_local_experts": 128,
         "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}})"},
    {"deepseek-v3", "deepseek-ai/DeepSeek-V3",
     R"({"model_type": "deepseek_v3", "num_hidden_layers": 61, "num_attention_heads": 128,
         "num_key_value_heads": 128, "hidden_size": 7168, "intermediate_size": 18432,
         "vocab_size": 129280, "max_position_embeddings": 163840, "q_lora_rank": 1536,
         "qk_nope_head_dim": 128, "v_head_dim": 128, "n_routed_experts": 256, "n_shared_experts": 1,
         "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 3,
         "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})"},
    {"jamba-1.5-mini", "ai21labs/AI21-Jamba-1.5-Mini",
     R"({"model_type": "jamba", "num_hidden_layers": 32, "num_attention_heads": 32,
         "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 14336,
         "vocab_size": 65536, "max_position_embeddings": 262144, "num_experts": 16,
         "num_experts_per_tok": 2})"},
    {"smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct",
     R"({"model_type": "llama", "num_hidden_layers": 30, "num_attention_heads": 9,
         "num_key_value_heads": 3, "hidden_size": 576, "intermediate_size": 1536,
         "vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": true})"},
});

}  // namespace

std::span<const KnownModel> KnownModels() { return kKnownModels; }

const KnownModel* FindKnownModel(std::string_view name) {
  for (const KnownModel& model : kKnownModels) {
    if (LooseName(model.name) == LooseName(name)) return &model;
  }
  return nullptr;
}

ModelSpec SpecOf(const KnownModel& known) {
  ModelSpec model = ParseConfig(known.config).value();
  model.notes.clear();  // The defaults are the model's own values.
  return model;
}

}  // namespace kvkeep::plan
