// Seeded mutations of configs and GGUF headers: each is refused with a message, or gives a plan.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "lib/plan/config.h"
#include "lib/plan/configs.h"
#include "lib/plan/gguf_spec.h"
#include "lib/plan/known_models.h"
#include "lib/plan/plan_json.h"

namespace kvkeep::plan {
namespace {

constexpr auto kNewerFamilies = std::to_array<std::pair<const char*, const char*>>(
    {{"deepseek_v4", R"("compress_ratios": [0, 4, 128, 4], "q_lora_rank": 32, "o_groups": 2)"},
     {"glm_moe_dsa", R"("indexer_types": ["full", "shared", "full", "shared"], "v_head_dim": 8,
                       "qk_nope_head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2)"},
     {"kimi_linear", R"("linear_attn_config": {"full_attn_layers": [4], "num_heads": 2},
                       "qk_nope_head_dim": 8, "v_head_dim": 8)"},
     {"lfm2", R"("full_attn_idxs": [1], "block_ff_dim": 96, "conv_L_cache": 3)"},
     {"mamba2", R"("state_size": 16, "n_groups": 2, "expand": 2, "conv_kernel": 4)"},
     {"minimax_m3", R"("sparse_attention_config": {"sparse_attention_freq": [0, 1, 1, 1],
                       "sparse_index_dim": 32, "sparse_num_index_heads": 2})"},
     {"nemotron-nas", R"("num_hidden_layers": 1, "block_configs":
                       [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 2.5}}])"}});

int Rounds() {
  const char* rounds = std::getenv("KVKEEP_SEEDS");
  return rounds != nullptr ? std::stoi(rounds) : 300;
}

// Changes or drops a few members, or adds those of another document.
Json Mutated(const std::vector<Json>& documents, std::mt19937& random) {
  static const Json kValues = Json::parse(R"([null, true, false, 0, 1, 2, 3, -1, 16, 1024, 65536,
      2147483647, 9223372036854775807, 1e300, 0.5, "", "7", "yarn", [], [0], [1, null], ["mamba"],
      {}, {"0": 1}])");
  const auto any = [&](auto& list) { return std::next(list.begin(), random() % list.size()); };
  Json document = *any(documents);
  for (int edits = 1 + random() % 3; edits > 0; --edits) {
    const auto member = any(*any(documents));
    switch (random() % 4) {
      case 0:
        document[member.key()] = *any(kValues);
        break;
      case 1:
        document[member.key()] = *member;
        break;
      case 2:
        // Somewhere inside a member.
        for (Json* inner = &*any(document); inner->is_structured() && !inner->empty();) {
          inner = &*any(*inner);
          if (!inner->is_structured() || random() % 3 == 0) *inner = *any(kValues);
        }
        break;
      default:
        document.erase(member.key());
    }
  }
  return document;
}

// Returns whether there was a plan.
bool Check(const Result<ModelSpec>& model) {
  const Result<Plan> plan = model.and_then([](const ModelSpec& spec) {
    return MakePlan(spec, {.hardware = {.kv_cache_bytes = int64_t{1} << 36}});
  });
  if (!plan) {
    EXPECT_NE(plan.error().message, "");
    return false;
  }
  EXPECT_EQ(plan->bytes_per_token > 0, !model->layers.empty());
  EXPECT_GT(plan->bytes_per_user, 0);
  EXPECT_GE(plan->allocated_bytes_per_user, plan->bytes_per_user);
  EXPECT_LE(plan->capacity->max_users * plan->bytes_per_user, int64_t{1} << 36);
  EXPECT_GE(plan->hardware.weight_bytes.value_or(0), 0);
  EXPECT_TRUE(ParseJson(ToJsonText(*plan)));
  return true;
}

TEST(HostileConfigTest, ChangedFieldsAndBytes) {
  std::vector<Json> documents;
  for (const std::string_view text : {kGemma27b, kDeepSeek, kJamba, kQwen3Next}) {
    documents.push_back(Json::parse(text));
  }
  for (const KnownModel& known : KnownModels()) documents.push_back(Json::parse(known.config()));
  documents.push_back(
      Json::parse(Small("gemma4_text", R"("per_layer_config": {"1": {"head_dim": 8}},
      "layer_types": ["mamba", "sliding_attention", "chunked_attention", "full_attention"],
      "no_rope_layers": [1, 1, 0, 1], "hybrid_override_pattern": "M*-M", "num_kv_shared_layers": 1,
      "sliding_window_pattern": "LG", "attn_layer_indices": [1], "use_sliding_window": true)")));
  for (const auto& [type, members] : kNewerFamilies) {
    for (const char* settings :
         {R"({"quant_algo": "MIXED_PRECISION", "ignore": ["*.attn.*"], "quantized_layers":
              {"layers.1.mlp": {"quant_algo": "NVFP4", "group_size": 16}}})",
          R"({"ignore": ["re:.*(q|k)_proj$"], "config_groups": {"a": {"targets": ["Linear"],
              "weights": {"num_bits": 8, "block_structure": [128, 128]}}}})",
          R"({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*up": {"bits": 8}}})"}) {
      documents.push_back(Json::parse(Small(type, members)));
      documents.back().update({{"vocab_size", 100},
                               {"intermediate_size", 64},
                               {"quantization_config", Json::parse(settings)}});
    }
  }
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int planned = 0;
  for (int round = 0; round < Rounds(); ++round) {
    std::string text = Mutated(documents, random).dump();
    if (round % 4 == 0) text[random() % text.size()] = static_cast<char>(random());
    SCOPED_TRACE(text);
    planned += Check(ParseConfig(text)) ? 1 : 0;
  }
  EXPECT_GT(planned, Rounds() / 10);
  EXPECT_LT(planned, Rounds());
}

TEST(HostileConfigTest, ChangedGgufMetadata) {
  std::vector<Json> documents;
  for (const std::string name : {"gemma4", "qwen3next"}) {
    Json& header = documents.emplace_back(Json{{"general.architecture", name}});
    const Json members = Json::parse(R"({"block_count": 4, "context_length": 4096,
        "embedding_length": 256, "attention.head_count": 4, "attention.head_count_kv": [2, 0, 2, 1],
        "attention.key_length": 64, "attention.key_length_swa": 32, "attention.sliding_window": 24,
        "attention.sliding_window_pattern": [1, 1, 0, 0], "attention.shared_kv_layers": 0,
        "nextn_predict_layers": 0, "full_attention_interval": 2, "ssm.state_size": 16,
        "ssm.inner_size": 64, "ssm.conv_kernel": 4, "ssm.group_count": 1})");
    const std::string prefix = name + ".";
    for (const auto& [key, value] : members.items()) header[prefix + key] = value;
  }
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int planned = 0;
  for (int round = 0; round < Rounds(); ++round) {
    const Json header = Mutated(documents, random);
    SCOPED_TRACE(header.dump());
    planned += Check(SpecFromGguf(header)) ? 1 : 0;
  }
  EXPECT_GT(planned, Rounds() / 10);
  EXPECT_LT(planned, Rounds());
}

}  // namespace
}  // namespace kvkeep::plan
