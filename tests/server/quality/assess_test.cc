#include "server/quality/assess.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <memory>
#include <string>
#include <utility>

#include "lib/base/files.h"
#include "server/quality/toy_model.h"
#include "support/temp_dir.h"

namespace kvkeep::quality {
namespace {

class AssessTest : public testing::Test {
 protected:
  AssessTest() { setenv("KVKEEP_HOME", home.path().c_str(), /*overwrite=*/1); }

  Assessment Assess(const char* dtype) {
    return AssessSetting(subject, {*ParseKvFormat(dtype)}).value();
  }

  TempDir home;
  std::string identity = "toy";
  std::string kv_constants = "first";
  int64_t computed_tokens = 0;
  const Subject subject{
      .create_executor = [this](const Formats& formats) -> Result<std::unique_ptr<Executor>> {
        return std::make_unique<ToyModel>(ToyModel::Options{.formats = formats,
                                                            .identity = identity,
                                                            .kv_constants = kv_constants,
                                                            .computed_tokens = &computed_tokens});
      },
      .text = PeriodicText(1024),
      .progress = [](std::string_view /*place*/) {}};
};

TEST_F(AssessTest, ASettingIsMeasuredOnceForEachModel) {
  const Assessment first = Assess("int4");
  EXPECT_NEAR(first.measurement.kl, 0.0158, 0.0001);
  EXPECT_EQ(computed_tokens, 4 * 511);
  EXPECT_TRUE(first.stored && !first.recalled);

  const Assessment again = Assess("int4");
  EXPECT_TRUE(again.recalled);
  EXPECT_EQ(again.measurement, first.measurement);
  EXPECT_EQ(computed_tokens, 4 * 511);

  EXPECT_EQ(Assess("int8").measurement.kl, 0);
  identity = "another";
  EXPECT_FALSE(Assess("int4").recalled);
}

TEST_F(AssessTest, NothingIsRecalledForOtherKvConstants) {
  const auto recalled = [&] {
    return std::pair(Assess("int4").recalled, AssessFit(subject, 0.1).value().recalled);
  };
  recalled();
  kv_constants = "second";
  EXPECT_EQ(recalled(), std::pair(false, false));
  kv_constants = "first";
  EXPECT_EQ(recalled(), std::pair(true, true));
}

TEST_F(AssessTest, AFitIsRememberedForItsBound) {
  const Assessment fit = AssessFit(subject, 0.002).value();
  EXPECT_EQ(std::ranges::count(fit.measurement.formats, KvType::kInt4, &KvFormat::keys), 2);
  EXPECT_LE(fit.measurement.kl, 0.002);
  computed_tokens = 0;
  EXPECT_EQ(AssessFit(subject, 0.002).value().measurement, fit.measurement);
  EXPECT_EQ(computed_tokens, 0);
  EXPECT_EQ(Describe(AssessFit(subject, 0.1).value().measurement.formats), "int4");
}

TEST_F(AssessTest, ADamagedRecordIsNeverRecalledWrongly) {
  const Measurement measurement{.formats = {{KvType::kInt8, KvType::kInt4}, {}},
                                .kl = std::numeric_limits<double>::infinity(),
                                .top_token_agreement = 0.1,
                                .perplexity = 2e30,
                                .reference_perplexity = 1.0 / 3};
  const Digest key{};
  ASSERT_TRUE(Remember(key, measurement));
  ASSERT_EQ(Recall(key), measurement);
  const std::filesystem::path path = home.path() / "quality" / ToHex(key);
  const std::string record = ReadSmallFile(path, 1000).value();
  for (size_t index = 0; index + 1 < record.size(); ++index) {
    std::string flipped = record;
    flipped[index] ^= 1;
    for (const std::string& damaged : {flipped, record.substr(0, index)}) {
      std::ofstream(path) << damaged;
      EXPECT_EQ(Recall(key).value_or(measurement), measurement) << damaged;
    }
  }
  std::ofstream(path) << "2" << record.substr(1);
  EXPECT_FALSE(Recall(key));
  std::ofstream(path.parent_path() / ToHex(Digest{1})) << record;
  EXPECT_FALSE(Recall(Digest{1}));
}

TEST_F(AssessTest, AnUnwritableHomeOnlyMeansMeasuringAgain) {
  std::ofstream(home.path() / "quality") << "a file in the folder's place";
  const Assessment first = Assess("int4");
  EXPECT_FALSE(first.stored);
  EXPECT_EQ(Assess("int4").measurement, first.measurement);
}

TEST(JudgeTest, RefusesWhatWrecksAModelUnlessTheUserInsists) {
  const auto judge = [](double kl, std::optional<double> max_kl, double perplexity = 20) {
    return Judge({.kl = kl, .reference_perplexity = perplexity}, max_kl, 50'000);
  };
  EXPECT_EQ(judge(0.02, std::nullopt), Verdict::kServe);
  EXPECT_EQ(judge(0.1, std::nullopt), Verdict::kWarn);
  EXPECT_EQ(judge(0.7, std::nullopt), Verdict::kRefuse);
  EXPECT_EQ(judge(0.7, 1), Verdict::kWarn);
  EXPECT_EQ(judge(0.02, 0.01), Verdict::kRefuse);
  EXPECT_EQ(judge(0.7, std::nullopt, 60'000), Verdict::kWarn);
  EXPECT_EQ(judge(0.7, 0.5, 60'000), Verdict::kRefuse);
}

}  // namespace
}  // namespace kvkeep::quality
