#include "lib/plan/config.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "lib/plan/configs.h"
#include "lib/plan/gguf_spec.h"
#include "lib/plan/known_models.h"

namespace kvkeep::plan {
namespace {

using testing::HasSubstr;

ModelSpec Parsed(std::string_view config) {
  const Result<ModelSpec> model = ParseConfig(config);
  if (!model) ADD_FAILURE() << model.error().message;
  return model.value();
}

std::string Refusal(std::string_view config) {
  const Result<ModelSpec> model = ParseConfig(config);
  return model ? "accepted" : model.error().message;
}

int64_t TokenBytes(const ModelSpec& model) {
  int64_t bytes = 0;
  for (const LayerShape& layer : model.layers) bytes += layer.bytes_per_token();
  return bytes;
}

std::vector<int64_t> States(int layers, int floats) {
  std::vector<int64_t> bytes(layers, int64_t{4} * floats);
  return bytes;
}

// A letter for each layer that stores KV: full, sliding or chunked.
std::string Spans(std::string_view config) {
  std::string letters;
  for (const LayerShape& layer : Parsed(config).layers) {
    letters += "FSC"[static_cast<int>(layer.span.kind)];
  }
  return letters;
}

TEST(ConfigTest, PublishedModelsHaveTheirKnownSizes) {
  EXPECT_EQ(TokenBytes(Parsed(kLlama70b)), 327'680);
  EXPECT_EQ(TokenBytes(Parsed(kGemma27b)), 507'904);
  EXPECT_EQ(TokenBytes(Parsed(kDeepSeek)), 70'272);
  EXPECT_EQ(TokenBytes(Parsed(kJamba)), 16'384);
  EXPECT_EQ(Parsed(kJamba).state_bytes, States(28, 8192 * (3 + 16)));
  EXPECT_EQ(TokenBytes(Parsed(kQwen3Next)), 24'576);
  EXPECT_EQ(Parsed(kQwen3Next).state_bytes, States(36, 79'036'416 / 36 / 4));
}

TEST(ConfigTest, ShortNamesHaveTheSameSizes) {
  for (const auto& [name, bytes] : {std::pair{"llama-3-70b", 327'680},
                                    {"llama-2-70b", 327'680},
                                    {"Llama2_7B", 524'288},
                                    {"qwen3-0.6b", 114'688},
                                    {"gemma-3-27b", 507'904},
                                    {"gpt-oss-20b", 49'152},
                                    {"deepseek-v3", 70'272},
                                    {"jamba-1.5-mini", 16'384},
                                    {"qwen3-next-80b", 24'576},
                                    {"smollm2-135m", 23'040}}) {
    EXPECT_EQ(TokenBytes(SpecOf(*FindKnownModel(name))), bytes) << name;
  }
  EXPECT_EQ(FindKnownModel("llama-31-70b"), nullptr);
  for (const KnownModel& known : KnownModels()) EXPECT_TRUE(SpecOf(known).weights) << known.name;
}

TEST(ConfigTest, ParametersAreThosePublished) {
  EXPECT_EQ(Parsed(kLlama70b).weights->parameters, 70'553'706'496);
  EXPECT_EQ(Parsed(kLlama70b).weights->bytes, 2 * 70'553'706'496);
  for (const auto& [name, billions, active] : {std::tuple{"mixtral-8x7b", 46.7, 12.9},
                                               {"gemma-3-27b", 27.0, 27.0},
                                               {"gpt-oss-20b", 20.9, 3.6},
                                               {"deepseek-v3", 671.0, 37.0},
                                               {"jamba-1.5-mini", 51.6, 12.0},
                                               {"qwen3-next-80b", 79.7, 3.5}}) {
    const Weights weights = *SpecOf(*FindKnownModel(name)).weights;
    EXPECT_NEAR(weights.parameters / 1e9, billions, 0.005 * billions) << name;
    EXPECT_NEAR(weights.active_parameters / 1e9, active, 0.03 * active) << name;
  }
  EXPECT_NEAR(SpecOf(*FindKnownModel("gpt-oss-20b")).weights->bytes / 0x1p30, 12.8, 0.05);
}

TEST(ConfigTest, ClassicFamiliesHaveNamesOfTheirOwn) {
  const auto heads = [](std::string_view config) { return Parsed(config).layers[0].kv_heads; };
  EXPECT_EQ(TokenBytes(Parsed(R"({"model_type":"gpt2","n_layer":12,"n_head":12,"n_embd":768})")),
            36'864);
  EXPECT_EQ(heads(R"({"model_type":"gpt_bigcode","n_layer":2,"n_head":48,"n_embd":6144})"), 1);
  EXPECT_EQ(heads(Small("falcon", R"("multi_query": true)")), 1);
  EXPECT_EQ(heads(Small("falcon", R"("num_key_value_heads": null, "num_kv_heads": 2,
                                     "multi_query": true, "new_decoder_architecture": true)")),
            2);
  EXPECT_EQ(heads(Small("llama", R"("num_key_value_heads": null)")), 4);
}

TEST(ConfigTest, EachFamilySaysWhichLayersHaveAWindow) {
  EXPECT_EQ(Spans(Small("mistral")), "SSSS");
  EXPECT_EQ(Spans(Small("mistral", R"("sliding_window": null)")), "FFFF");
  EXPECT_EQ(Spans(Small("gemma2")), "SFSF");
  EXPECT_EQ(Spans(Small("gemma3_text", R"("sliding_window_pattern": 3)")), "SSFS");
  EXPECT_EQ(Spans(Small("exaone4", R"("sliding_window_pattern": "LLGL")")), "SSFS");
  EXPECT_EQ(Spans(Small("gpt_oss", R"("layer_types": ["full_attention", "sliding_attention",
                                      "sliding_attention", "full_attention"])")),
            "FSSF");
  const std::string qwen = R"("sliding_window": 64, "max_window_layers": 3)";
  EXPECT_EQ(Spans(Small("qwen2", qwen)), "FFFF");
  EXPECT_EQ(Spans(Small("qwen2", qwen + R"(, "use_sliding_window": false)")), "FFFF");
  EXPECT_EQ(Spans(Small("qwen2", qwen + R"(, "use_sliding_window": true)")), "FFFS");
  EXPECT_EQ(Spans(Small("qwen2_moe", qwen + R"(, "use_sliding_window": true)")), "SFSF");
  EXPECT_EQ(Spans(Small("llama4_text", R"("no_rope_layers": [])")), "CCCF");
  EXPECT_EQ(Spans(Small("llama4_text", R"("no_rope_layers": [1, 0, 1, 1])")), "CFCC");
  EXPECT_EQ(Spans(Small("llama4_text", R"("attention_chunk_size": null)")), "FFFF");
  EXPECT_EQ(Spans(Small("smollm3", R"("no_rope_layers": [1, 0, 1, 1])")), "FFFF");
  EXPECT_EQ(Spans(Small("gemma3n_text", R"("num_kv_shared_layers": 1)")), "SSS");
}

TEST(ConfigTest, Mamba2HybridsHaveTheirState) {
  const ModelSpec model = Parsed(Small("nemotron_h", R"(
      "hybrid_override_pattern": "M-*M", "mamba_num_heads": 8, "mamba_head_dim": 64,
      "ssm_state_size": 128, "n_groups": 2, "conv_kernel": 4, "time_step_limit": [0.0, Infinity])"));
  EXPECT_EQ(model.layers.size(), 1);
  EXPECT_EQ(model.state_bytes, States(2, (512 + 2 * 2 * 128) * 3 + 512 * 128));
}

TEST(ConfigTest, EachRecurrentFamilyHasItsOwnNames) {
  for (const auto& [type, members, attending, recurrent, floats] :
       {std::tuple{"lfm2", R"("full_attn_idxs": [2])", 1, 3, 2 * 256},
        {"lfm2", "", 4, 0, 0},
        {"lfm2_moe",
         R"("layer_types": ["conv", "full_attention", "conv", "conv"], "conv_L_cache": 5)", 1, 3,
         4 * 256},
        {"falcon_h1", R"("mamba_d_ssm": 64, "mamba_d_state": 8)", 4, 4, 3 * (64 + 16) + 64 * 8},
        {"falcon_mamba", R"("expand": 16, "intermediate_size": 512)", 0, 4, 512 * (3 + 16)},
        {"mamba2", R"("num_attention_heads": null, "state_size": 32, "n_groups": 2, "expand": 1)",
         0, 4, 3 * (256 + 128) + 256 * 32}}) {
    const ModelSpec model = Parsed(Small(type, members));
    EXPECT_EQ(model.layers.size(), attending) << type;
    EXPECT_EQ(model.state_bytes, States(recurrent, floats)) << type;
  }
  EXPECT_THAT(Refusal(Small("mamba2", R"("state_size": 65536)")), HasSubstr("of state in a layer"));
}

// The counts are of the models that transformers builds from these, with their small vectors.
TEST(ConfigTest, RecurrentFamiliesHaveTheirParameters) {
  for (const auto& [config, parameters] :
       {std::pair{R"({"model_type": "lfm2", "num_hidden_layers": 16, "num_attention_heads": 16,
            "hidden_size": 1024, "block_ff_dim": 6656, "vocab_size": 65536,
            "full_attn_idxs": [2, 5, 8, 10, 12, 14]})",
                  354'483'968.0},
        {R"({"model_type": "mamba2", "num_hidden_layers": 64, "num_heads": 128, "hidden_size": 4096,
            "vocab_size": 32768})",
         7'285'403'648.0},
        {R"({"model_type": "granitemoehybrid", "num_hidden_layers": 4, "num_attention_heads": 32,
            "hidden_size": 4096, "vocab_size": 32000, "mamba_n_heads": 128, "num_local_experts": 0,
            "layer_types": ["mamba", "attention", "mamba", "mamba"]})",
         689'631'872.0}}) {
    EXPECT_NEAR(Parsed(config).weights->parameters / parameters, 1, 2e-4) << config;
  }
}

TEST(ConfigTest, ANestedConfigTakesItsClassDefaultsAndSaysSo) {
  const ModelSpec model = Parsed(R"({"model_type": "gemma3", "text_config": {"hidden_size": 2560,
      "model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}})");
  EXPECT_EQ(TokenBytes(model), 34 * 4 * 256 * 4);
  EXPECT_EQ(model.max_context, 131'072);
  EXPECT_THAT(model.notes.front(), HasSubstr("head_dim = 256"));
  EXPECT_THAT(Parsed(kLlama70b).notes, testing::IsEmpty());
}

TEST(ConfigTest, YarnLengthensTheContext) {
  EXPECT_EQ(Parsed(Small("qwen2", R"("max_position_embeddings": 32768, "rope_scaling": {"type":
      "yarn", "factor": 4.0, "original_max_position_embeddings": 32768})"))
                .max_context,
            131'072);
}

TEST(ConfigTest, AMissingFieldIsNamed) {
  for (const char* field : {"num_hidden_layers", "num_attention_heads", "hidden_size"}) {
    std::string config(kLlama70b);
    config.insert(config.find(field), "no_");
    EXPECT_THAT(Refusal(config), HasSubstr(std::string(field) + "' is required"));
  }
  EXPECT_THAT(Refusal(Small("new", R"("num_key_value_heads": null)")),
              HasSubstr("num_key_value_heads"));
  EXPECT_THAT(Refusal(Small("llama", R"("kv_lora_rank": 512)")), HasSubstr("qk_rope_head_dim"));
  EXPECT_THAT(Refusal(Small("llama", R"("head_dim": null, "hidden_size": 250)")),
              HasSubstr("head_dim"));
  EXPECT_THAT(Refusal(R"({"text_config": {"model_type": "qwen3"}})"),
              HasSubstr("text_config.num_hidden_layers"));
}

TEST(ConfigTest, AnUnknownLayoutIsNamed) {
  EXPECT_THAT(Refusal(Small("llama", R"("num_hidden_layers": 1, "layer_types": ["warp"])")),
              HasSubstr("\"warp\""));
  EXPECT_THAT(Refusal(Small("llama", R"("layer_types": ["full_attention"])")),
              HasSubstr("lists 1 layers"));
  EXPECT_THAT(Refusal(Small("new", R"("sliding_window": 64)")), HasSubstr("add layer_types"));
  EXPECT_THAT(Refusal(Small("new", R"("index_head_dim": 128)")), HasSubstr("index_head_dim"));
  EXPECT_THAT(Refusal(R"({"model_type": "zamba", "state_size": 16})"), HasSubstr("\"zamba\""));
  EXPECT_THAT(Refusal(Small("t5", R"("is_encoder_decoder": true)")), HasSubstr("only decoders"));

  const ModelSpec plain = Parsed(Small("new"));
  EXPECT_THAT(plain.notes.front(), HasSubstr("\"new\" is not known"));
  EXPECT_FALSE(plain.weights);
}

TEST(ConfigTest, AGgufHeaderSaysThatItsIndexKeysAreNotCounted) {
  Json header = {{"general.architecture", "x"},
                 {"x.block_count", 2},
                 {"x.embedding_length", 256},
                 {"x.attention.head_count", 4}};
  EXPECT_THAT(SpecFromGguf(header).value().notes, testing::IsEmpty());
  header["x.attention.indexer.key_length"] = 128;
  EXPECT_THAT(SpecFromGguf(header).value().notes, testing::ElementsAre(HasSubstr("index keys")));
}

TEST(ConfigTest, AFileAsPeopleSaveItReadsTheSame) {
  std::string saved = "\xEF\xBB\xBF\r\n" + std::string(kLlama70b) + "\r\n\r\n";
  saved.replace(saved.find("llama"), 5, "LLaMA");
  saved.replace(saved.find("80"), 2, "80.0");
  EXPECT_EQ(TokenBytes(Parsed(saved)), 327'680);
  EXPECT_EQ(Parsed(saved).architecture, "llama");
  EXPECT_EQ(Parsed(Small("NaN \\\" Infinity")).architecture, "nan \" infinity");
}

}  // namespace
}  // namespace kvkeep::plan
