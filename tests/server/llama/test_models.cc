#include "server/llama/test_models.h"

#include <ggml-cpp.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <map>
#include <random>
#include <sstream>

#include "server/llama/scratch_sequence.h"

namespace kvkeep {
namespace {

const std::filesystem::path kScratch = KVKEEP_TEST_SCRATCH;

// Keeps remembered digests out of the user's own home.
const int kHomeIsSet = setenv("KVKEEP_HOME", (kScratch / "home").c_str(), /*overwrite=*/1);

}  // namespace

std::vector<std::string> GeneratedModels() {
  return {"llama",        "llama-q8_0", "llama-k-quants", "qwen2",
          "qwen3",        "qwen3moe",   "gemma2",         "gemma3",
          "gpt2",         "bloom",      "phi3",           "gpt-oss",
          "llama4",       "deepseek2",  "deepseek2-q8_0", "deepseek2-expanded",
          "qwen3moe-q4_1"};
}

std::vector<std::string> AllModels() {
  std::vector<std::string> names = GeneratedModels();
  names.insert(names.end(), {"Q8_0", "F16"});
  return names;
}

std::vector<std::string> HybridModels() {
  if (const char* others = std::getenv("KVKEEP_TEST_HYBRIDS")) {
    std::istringstream names(others);
    return {std::istream_iterator<std::string>(names), {}};
  }
  return {"jamba",  "lfm2",      "granitehybrid", "nemotron_h", "qwen3next",
          "mamba2", "mamba",     "falcon-h1",     "lfm2moe",    "nemotron_h_moe",
          "qwen35", "qwen35moe", "plamo2",        "kimi-linear"};
}

bool IsReal(const std::string& name) { return name == "Q8_0" || name == "F16"; }

std::filesystem::path ModelPath(const std::string& name) {
  if (!IsReal(name)) return std::filesystem::path(KVKEEP_TEST_MODELS) / (name + ".gguf");
  const char* path = std::getenv(("KVKEEP_TEST_MODEL_" + name).c_str());
  return path != nullptr ? path : "";
}

Model& SharedModel(const std::string& name) {
  static std::map<std::string, std::unique_ptr<Model>> models;
  std::unique_ptr<Model>& model = models[name];
  if (!model) model = Must(Model::Load(ModelPath(name)));
  return *model;
}

std::string ModelTest::Name(const testing::TestParamInfo<std::string>& info) {
  std::string name = IsReal(info.param) ? "real_" + info.param : info.param;
  std::ranges::replace(name, '-', '_');
  return name;
}

void ModelTest::SetUp() {
  const std::filesystem::path path = ModelPath(GetParam());
  if (path.empty()) GTEST_SKIP() << "KVKEEP_TEST_MODEL_" << GetParam() << " is not set";
  model = &SharedModel(GetParam());
}

std::vector<Token> SomeTokens(int32_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(50 + random() % 1000);
  return tokens;
}

std::vector<Logits> RunInChunks(Executor& executor, std::span<const Token> tokens,
                                int32_t chunk_tokens, bool after_each_token) {
  const ScratchSequence sequence(executor.info().layout, {tokens.begin(), tokens.end()});
  std::vector<Logits> logits;
  for (int32_t position = 0; position < sequence.size(); position += chunk_tokens) {
    StepSequence chunk =
        sequence.Chunk(position, std::min(position + chunk_tokens, sequence.size()));
    chunk.wants_logits = true;
    if (after_each_token) chunk.logit_rows = static_cast<int32_t>(chunk.tokens.size());
    for (const std::span<const float> row : Must(executor.Execute({&chunk, 1}))) {
      logits.emplace_back(row.begin(), row.end());
    }
  }
  return logits;
}

std::filesystem::path ScratchFolder() {
  std::filesystem::path folder =
      kScratch / testing::UnitTest::GetInstance()->current_test_info()->name();
  std::filesystem::remove_all(folder);
  std::filesystem::create_directories(folder);
  return folder;
}

std::filesystem::path Edited(const std::string& name,
                             const std::function<void(gguf_context*, ggml_context*)>& edit) {
  ggml_context* tensors = nullptr;
  const gguf_context_ptr original(gguf_init_from_file(ModelPath(name).c_str(), {.ctx = &tensors}));
  const ggml_context_ptr owner(tensors);
  const gguf_context_ptr copy(gguf_init_empty());
  gguf_set_kv(copy.get(), original.get());
  edit(copy.get(), tensors);
  for (int64_t id = 0; id < gguf_get_n_tensors(original.get()); ++id) {
    gguf_add_tensor(copy.get(), ggml_get_tensor(tensors, gguf_get_tensor_name(original.get(), id)));
  }
  std::filesystem::path path = ScratchFolder() / "edited.gguf";
  gguf_write_to_file(copy.get(), path.c_str(), /*only_meta=*/false);
  return path;
}

std::filesystem::path WithValue(const std::string& name, const char* key, uint32_t value) {
  return Edited(name,
                [&](gguf_context* gguf, ggml_context*) { gguf_set_val_u32(gguf, key, value); });
}

std::filesystem::path WithNanEmbedding(const std::string& name, Token token) {
  std::vector<uint8_t> sound;
  return Edited(name, [&](gguf_context* gguf, ggml_context* tensors) {
    const ggml_tensor* table = ggml_get_tensor(tensors, "token_embd.weight");
    if (ggml_get_tensor(tensors, "output.weight") == nullptr) {  // Or every logit row has a NaN.
      sound.resize(ggml_nbytes(table));
      ggml_tensor output = *table;
      output.data = std::memcpy(sound.data(), table->data, sound.size());
      gguf_add_tensor(gguf, ggml_set_name(&output, "output.weight"));
    }
    std::fill_n(static_cast<uint8_t*>(table->data) + token * table->nb[1], table->nb[1], 0xFF);
  });
}

}  // namespace kvkeep
