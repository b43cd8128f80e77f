// Quantised KV under real graphs: calibration, and how far logits move.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

ExecutorOptions Quantised(KvType type, ExecutorOptions options = kRoomyOptions) {
  options.kv_formats = {{type, type}};
  return options;
}

double LogitError(const Logits& actual, const Logits& expected) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return std::sqrt(error / norm);
}

class QuantisedModelTest : public ModelTest {};

TEST_P(QuantisedModelTest, LogitsStayCloserWithMoreBits) {
  const std::vector<Token> tokens = SomeTokens(300, 4);
  const auto logits = [&](KvType type) {
    Logits all;
    for (const Logits& row :
         RunInChunks(*Must(model->CreateExecutor(Quantised(type))), tokens, 50)) {
      all.insert(all.end(), row.begin(), row.end());
    }
    return all;
  };
  const Logits exact = logits(KvType::kF16);
  const double int8 = LogitError(logits(KvType::kInt8), exact);
  EXPECT_GT(int8, 0);
  EXPECT_LT(int8, 0.2);  // A small change may choose another expert.
  EXPECT_GT(LogitError(logits(KvType::kInt4), exact), 2 * int8);
}

INSTANTIATE_TEST_SUITE_P(Models, QuantisedModelTest, testing::ValuesIn(GeneratedModels()),
                         ModelTest::Name);
INSTANTIATE_TEST_SUITE_P(Hybrids, QuantisedModelTest, testing::Values("lfm2", "qwen35"),
                         ModelTest::Name);

class CalibrationTest : public testing::Test {
 protected:
  CalibrationTest() { std::filesystem::remove_all(folder); }

  static std::string Constants(const ExecutorOptions& options, const std::string& name = "llama") {
    const auto model = Must(Model::Load(ModelPath(name)));
    return Must(model->CreateExecutor(options))->info().kv_constants;
  }

  const std::filesystem::path folder =
      std::filesystem::path(getenv("KVKEEP_HOME")) / "calibrations";
};

TEST_F(CalibrationTest, ConstantsDependOnTheModelAlone) {
  EXPECT_EQ(Constants(kRoomyOptions), "");
  const std::string constants = Constants(Quantised(KvType::kInt8));
  std::filesystem::remove_all(folder);
  EXPECT_EQ(Constants(Quantised(KvType::kInt4, {.threads = 2,
                                                .block_tokens = 64,
                                                .max_step_tokens = 7,
                                                .max_model_len = 100,
                                                .kv_cache_bytes = 1 << 20})),
            constants);
  EXPECT_NE(Constants(Quantised(KvType::kInt8), "qwen2"), constants);
}

TEST_F(CalibrationTest, IsRememberedAndRedoneIfItsFileIsDamaged) {
  const std::string constants = Constants(Quantised(KvType::kInt8));
  const std::filesystem::path file = std::filesystem::directory_iterator(folder)->path();
  const auto long_ago = std::filesystem::last_write_time(file) - std::chrono::hours(1);
  std::filesystem::last_write_time(file, long_ago);
  EXPECT_EQ(Constants(Quantised(KvType::kInt8)), constants);
  EXPECT_EQ(std::filesystem::last_write_time(file), long_ago);
  std::ofstream(file, std::ios::in | std::ios::binary).seekp(300) << "damage";
  EXPECT_EQ(Constants(Quantised(KvType::kInt8)), constants);
}

TEST_F(CalibrationTest, AdoptedConstantsAreTheOnesUsed) {
  const auto model = Must(Model::Load(ModelPath("llama")));
  const auto executor = Must(model->CreateExecutor(Quantised(KvType::kInt4)));
  const std::string own = executor->info().kv_constants;
  const std::vector<Token> tokens = SomeTokens(40, 1);
  const Logits before = RunInChunks(*executor, tokens, 40).back();
  EXPECT_FALSE(executor->AdoptKvConstants(own + "more"));
  EXPECT_EQ(executor->info().kv_constants, own);

  std::string other = own;
  const float scale = 3;  // Of the last layer's last value channel.
  std::memcpy(&other[other.size() - sizeof scale], &scale, sizeof scale);
  ASSERT_TRUE(executor->AdoptKvConstants(other));
  EXPECT_EQ(executor->info().kv_constants, other);
  EXPECT_NE(RunInChunks(*executor, tokens, 40).back(), before);
  ASSERT_TRUE(executor->AdoptKvConstants(own));
  EXPECT_EQ(RunInChunks(*executor, tokens, 40).back(), before);
}

}  // namespace
}  // namespace kvkeep
