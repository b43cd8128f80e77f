#include "server/llama/test_models.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <random>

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

}  // namespace kvkeep
