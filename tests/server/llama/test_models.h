// The models that tests run on, and a way to drive an executor without an engine.
#pragma once

#include <gguf.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kvkeep/executor.h"
#include "server/llama/model.h"

namespace kvkeep {

using Logits = std::vector<float>;

// Names of generated models that kvkeep serves, and that have only attention.
std::vector<std::string> GeneratedModels();
// Those, and "Q8_0" and "F16" for the real model.
std::vector<std::string> AllModels();
// Names of generated models with recurrent layers. KVKEEP_TEST_HYBRIDS may list others in their
// place, which make_hybrids.py has written to the same folder.
std::vector<std::string> HybridModels();

bool IsReal(const std::string& name);

// Empty for the real model, if the environment does not name it.
std::filesystem::path ModelPath(const std::string& name);

// Throws the error's message, which fails the test.
template <typename T>
T Must(Result<T> result) {
  if (!result) throw std::runtime_error(result.error().message);
  return std::move(*result);
}

inline constexpr ExecutorOptions kRoomyOptions = {.kv_cache_bytes = int64_t{1} << 40};

template <typename T>
std::string ErrorOf(const Result<T>& result) {
  return result ? "no error" : result.error().message;
}

// Loaded once for all of the program's tests.
Model& SharedModel(const std::string& name);

// A test that runs once for each model in a list.
class ModelTest : public testing::TestWithParam<std::string> {
 public:
  static std::string Name(const testing::TestParamInfo<std::string>& info);

 protected:
  void SetUp() override;

  Model* model = nullptr;  // Shared.
};

// Ordinary tokens of every test model, the same on every machine.
std::vector<Token> SomeTokens(int32_t count, uint32_t seed);

// Runs one sequence in chunks of `chunk_tokens`, and returns the logits after each chunk, or
// after each token.
std::vector<Logits> RunInChunks(Executor& executor, std::span<const Token> tokens,
                                int32_t chunk_tokens, bool after_each_token = false);

// A folder of the running test's own, which is empty at first.
std::filesystem::path ScratchFolder();

// A copy of a generated model in that folder, after `edit` has changed its metadata or tensors.
std::filesystem::path Edited(const std::string& name,
                             const std::function<void(gguf_context*, ggml_context*)>& edit);
std::filesystem::path WithValue(const std::string& name, const char* key, uint32_t value);
// The embedding of `token` is NaN, whatever its type.
std::filesystem::path WithNanEmbedding(const std::string& name, Token token);

}  // namespace kvkeep
