// kvkeep's executor against stock llama.cpp, with its own cache and kernels.
#include <gtest/gtest.h>
#include <llama-cpp.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "server/llama/model_file.h"
#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

std::vector<Logits> StockLogits(const std::filesystem::path& path, int32_t context_tokens,
                                std::vector<Token> tokens, int32_t chunk_tokens) {
  const llama_model_ptr model = Must(OpenModel(ModelFiles(path)));
  llama_context_params params = llama_context_default_params();
  params.n_ctx = context_tokens;
  params.n_threads = params.n_threads_batch = 2;
  const llama_context_ptr context(llama_init_from_model(model.get(), params));
  const int32_t vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model.get()));
  std::vector<Logits> logits;
  for (size_t position = 0; position < tokens.size(); position += chunk_tokens) {
    EXPECT_EQ(llama_decode(context.get(), llama_batch_get_one(&tokens[position], chunk_tokens)), 0);
    const float* row = llama_get_logits_ith(context.get(), -1);
    logits.emplace_back(row, row + vocab_size);
  }
  return logits;
}

// The median over rows, since rounding can send a single token to another expert.
double RelativeError(const std::vector<Logits>& actual, const std::vector<Logits>& expected) {
  std::vector<double> errors;
  for (size_t row = 0; row < expected.size(); ++row) {
    double error = 0;
    double norm = 0;
    for (size_t token = 0; token < expected[row].size(); ++token) {
      const double wanted = expected[row][token];
      const double difference = actual.at(row).at(token) - wanted;
      error += difference * difference;
      norm += wanted * wanted;
    }
    EXPECT_TRUE(std::isfinite(error));
    errors.push_back(std::sqrt(error / norm));
  }
  std::ranges::sort(errors);
  return errors[errors.size() / 2];
}

class AgreementTest : public ModelTest {};

TEST_P(AgreementTest, LogitsAgreeWithStockLlamaCpp) {
  // Where ggml rounds activations to 8 bits, small differences flip roundings and so grow.
  const std::set<std::string> quantized = {"llama-k-quants", "gpt-oss", "qwen3moe-q4_1", "Q8_0"};
  const double tolerance =
      quantized.contains(GetParam()) || GetParam().ends_with("q8_0") ? 0.08 : 0.01;
  const auto executor = Must(model->CreateExecutor(kRoomyOptions));
  const int32_t chunk = IsReal(GetParam()) ? 3 : 9;  // ggml's own kernels are slow.
  const std::vector<Token> tokens = SomeTokens(chunk * (IsReal(GetParam()) ? 3 : 20), 1);
  const double error = RelativeError(
      RunInChunks(*executor, tokens, chunk),
      StockLogits(ModelPath(GetParam()), executor->info().max_model_len, tokens, chunk));
  RecordProperty("relative_error", std::to_string(error));
  EXPECT_LT(error, tolerance);
}

INSTANTIATE_TEST_SUITE_P(Models, AgreementTest, testing::ValuesIn(AllModels()), ModelTest::Name);
INSTANTIATE_TEST_SUITE_P(Hybrids, AgreementTest, testing::ValuesIn(HybridModels()),
                         ModelTest::Name);

TEST(RopeFactorsTest, FollowMaxModelLenAndNotTheStepOrThePool) {
  const auto model = Must(Model::Load(ModelPath("phi3")));
  const std::vector<Token> tokens = SomeTokens(90, 1);
  const std::vector<Logits> with_short = StockLogits(ModelPath("phi3"), 1024, tokens, 9);
  const std::vector<Logits> with_long = StockLogits(ModelPath("phi3"), 1280, tokens, 9);
  ASSERT_GT(RelativeError(with_short, with_long), 0.3);

  const int64_t bytes_for_1024 = int64_t{1024} * 512;
  const auto long_context = Must(model->CreateExecutor(
      {.max_step_tokens = 64, .max_model_len = 1025, .kv_cache_bytes = 2 * bytes_for_1024}));
  const auto short_context = Must(model->CreateExecutor(
      {.max_step_tokens = 2048, .max_model_len = 1024, .kv_cache_bytes = 2 * bytes_for_1024}));
  const auto small_cache = Must(model->CreateExecutor({.kv_cache_bytes = bytes_for_1024}));
  EXPECT_LT(RelativeError(RunInChunks(*long_context, tokens, 9), with_long), 0.01);
  EXPECT_LT(RelativeError(RunInChunks(*short_context, tokens, 9), with_short), 0.01);
  EXPECT_LT(RelativeError(RunInChunks(*small_cache, tokens, 9), with_long), 0.01);
  EXPECT_EQ(RunInChunks(*small_cache, tokens, 9), RunInChunks(*long_context, tokens, 9));
  EXPECT_NE(long_context->info().identity, short_context->info().identity);
  EXPECT_EQ(small_cache->info().identity, long_context->info().identity);
  EXPECT_EQ(small_cache->info().max_model_len, 1024);
  EXPECT_EQ(small_cache->info().max_bounded_len, 8192);
}

TEST(RopeFactorsTest, AgreeWithStockLlamaCppBeyondTheOriginalContext) {
  constexpr int32_t kChunkTokens = 64;
  const auto model = Must(Model::Load(ModelPath("phi3")));
  const std::vector<Token> tokens = SomeTokens(1536, 1);
  const auto beyond = [](std::vector<Logits> logits) {
    logits.erase(logits.begin(), logits.begin() + 1024 / kChunkTokens);
    return logits;
  };
  const auto executor = Must(model->CreateExecutor(
      {.max_step_tokens = kChunkTokens, .kv_cache_bytes = kRoomyOptions.kv_cache_bytes}));
  EXPECT_LT(RelativeError(beyond(RunInChunks(*executor, tokens, kChunkTokens)),
                          beyond(StockLogits(ModelPath("phi3"), 8192, tokens, kChunkTokens))),
            0.01);
}

}  // namespace
}  // namespace kvkeep
