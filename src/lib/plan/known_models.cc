#include "lib/plan/known_models.h"

#include <fmt/format.h>

#include <array>

#include "lib/plan/config.h"

namespace kvkeep::plan {
namespace {

// Name, repository, model type; layers, heads, KV heads; hidden, intermediate and vocabulary sizes;
// context; and any other fields of its config.
constexpr auto kKnownModels = std::to_array<KnownModel>({
    {"llama-2-7b", "meta-llama/Llama-2-7b-chat-hf", "llama", 32, 32, 32, 4096, 11008, 32000, 4096},
    {"llama-2-13b", "meta-llama/Llama-2-13b-chat-hf", "llama", 40, 40, 40, 5120, 13824, 32000,
     4096},
    {"llama-2-70b", "meta-llama/Llama-2-70b-chat-hf", "llama", 80, 64, 8, 8192, 28672, 32000, 4096},
    {"llama-3-8b", "meta-llama/Meta-Llama-3-8B-Instruct", "llama", 32, 32, 8, 4096, 14336, 128256,
     8192},
    {"llama-3-70b", "meta-llama/Meta-Llama-3-70B-Instruct", "llama", 80, 64, 8, 8192, 28672, 128256,
     8192},
    {"llama-3.1-8b", "meta-llama/Llama-3.1-8B-Instruct", "llama", 32, 32, 8, 4096, 14336, 128256,
     131072},
    {"llama-3.1-70b", "meta-llama/Llama-3.1-70B-Instruct", "llama", 80, 64, 8, 8192, 28672, 128256,
     131072},
    {"llama-3.1-405b", "meta-llama/Llama-3.1-405B-Instruct", "llama", 126, 128, 8, 16384, 53248,
     128256, 131072},
    {"llama-3.3-70b", "meta-llama/Llama-3.3-70B-Instruct", "llama", 80, 64, 8, 8192, 28672, 128256,
     131072},
    {"llama-4-scout", "meta-llama/Llama-4-Scout-17B-16E-Instruct", "llama4_text", 48, 40, 8, 5120,
     8192, 202048, 10485760,
     R"("head_dim": 128, "attention_chunk_size": 8192, "no_rope_layer_interval": 4,
        "num_local_experts": 16, "num_experts_per_tok": 1)"},
    {"mistral-7b", "mistralai/Mistral-7B-Instruct-v0.3", "mistral", 32, 32, 8, 4096, 14336, 32768,
     32768, R"("sliding_window": null)"},
    {"mixtral-8x7b", "mistralai/Mixtral-8x7B-Instruct-v0.1", "mixtral", 32, 32, 8, 4096, 14336,
     32000, 32768, R"("num_local_experts": 8, "num_experts_per_tok": 2)"},
    {"qwen2.5-7b", "Qwen/Qwen2.5-7B-Instruct", "qwen2", 28, 28, 4, 3584, 18944, 152064, 32768},
    {"qwen2.5-72b", "Qwen/Qwen2.5-72B-Instruct", "qwen2", 80, 64, 8, 8192, 29568, 152064, 32768},
    {"qwen3-0.6b", "Qwen/Qwen3-0.6B", "qwen3", 28, 16, 8, 1024, 3072, 151936, 40960,
     R"("head_dim": 128, "tie_word_embeddings": true)"},
    {"qwen3-8b", "Qwen/Qwen3-8B", "qwen3", 36, 32, 8, 4096, 12288, 151936, 40960,
     R"("head_dim": 128)"},
    {"qwen3-32b", "Qwen/Qwen3-32B", "qwen3", 64, 64, 8, 5120, 25600, 151936, 40960,
     R"("head_dim": 128)"},
    {"qwen3-next-80b", "Qwen/Qwen3-Next-80B-A3B-Instruct", "qwen3_next", 48, 16, 2, 2048, 5120,
     151936, 262144,
     R"("num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512)"},
    {"gemma-3-27b", "google/gemma-3-27b-it", "gemma3_text", 62, 32, 16, 5376, 21504, 262208, 131072,
     R"("head_dim": 128, "sliding_window": 1024)"},
    {"gpt-oss-20b", "openai/gpt-oss-20b", "gpt_oss", 24, 64, 8, 2880, 2880, 201088, 131072,
     R"("num_local_experts": 32, "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"})"},
    {"gpt-oss-120b", "openai/gpt-oss-120b", "gpt_oss", 36, 64, 8, 2880, 2880, 201088, 131072,
     R"("num_local_experts": 128, "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"})"},
    {"deepseek-v3", "deepseek-ai/DeepSeek-V3", "deepseek_v3", 61, 128, 128, 7168, 18432, 129280,
     163840,
     R"("q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128, "n_routed_experts": 256,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
        "first_k_dense_replace": 3,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})"},
    {"jamba-1.5-mini", "ai21labs/AI21-Jamba-1.5-Mini", "jamba", 32, 32, 8, 4096, 14336, 65536,
     262144, R"("num_experts": 16, "num_experts_per_tok": 2)"},
    {"smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", 30, 9, 3, 576, 1536, 49152,
     8192, R"("tie_word_embeddings": true)"},
});

}  // namespace

std::string KnownModel::config() const {
  return fmt::format(R"({{"model_type": "{}", "num_hidden_layers": {}, "num_attention_heads": {},
      "num_key_value_heads": {}, "hidden_size": {}, "intermediate_size": {}, "vocab_size": {},
      "max_position_embeddings": {}{}{}}})",
                     model_type, layers, heads, kv_heads, hidden_size, intermediate_size,
                     vocab_size, max_context, other_fields.empty() ? "" : ", ", other_fields);
}

std::span<const KnownModel> KnownModels() { return kKnownModels; }

const KnownModel* FindKnownModel(std::string_view name) {
  for (const KnownModel& model : kKnownModels) {
    if (LooseName(model.name) == LooseName(name)) return &model;
  }
  return nullptr;
}

ModelSpec SpecOf(const KnownModel& known) {
  ModelSpec model = ParseConfig(known.config()).value();
  model.notes.clear();  // The defaults are the model's own values.
  return model;
}

}  // namespace kvkeep::plan
