// Stored blocks outlive a build, so arithmetic must not change unless the fingerprint does.
#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <array>
#include <cmath>

#include "base/digest.h"
#include "kernels/numerics.h"
#include "llama/runtime.h"
#include "llama/test_models.h"

namespace kvkeep {
namespace {

// After a deliberate change, raise kKernelVersion and copy the new values from the failure. Never
// record new logits for an old version.
constexpr int32_t kRecordedKernelVersion = 1;
constexpr std::string_view kRecordedPlatform = "bb5d4d2ee5e44d22";
constexpr std::string_view kRecordedLogits = "117b83a2835b593b";
// The same for kLowBitProductVersion, and the models that it counts for.
constexpr int32_t kRecordedLowBitVersion = 1;
constexpr std::string_view kRecordedLowBitLogits = "51ee51c6aa4b8e0e";

bool HasLowBitWeights(const std::string& name) {
  return name == "llama-k-quants" || name == "gpt-oss";
}

std::string Short(Hasher& hasher) { return ToHex(hasher.Finish()).substr(0, 16); }

// All that the logits depend on besides kvkeep's code: ggml, and the parts of libm that it calls.
std::string Platform() {
  Hasher hasher;
  hasher.Add("instruction set", kernels::TargetName()).Add("ggml", GgmlBuild());
  for (int step = 1; step <= 100'000; ++step) {
    const float x = static_cast<float>(step) / 12'500;
    const std::array values = {std::sin(70 * x), std::cos(70 * x), std::exp(x - 4),
                               std::tanh(x - 4), std::log(x),      std::pow(10'000.0F, -x / 8)};
    hasher.Add("libm", std::as_bytes(std::span(values)));
  }
  return Short(hasher);
}

std::string NumericsId(const std::string& name = "llama") {
  const auto model = Must(Model::Load(ModelPath(name)));
  return Must(model->CreateExecutor(kRoomyOptions))->info().numerics_id;
}

// Nearly every x86 machine has AVX2, so one record serves them all.
class RecordedLogitsTest : public testing::Test {
 protected:
  RecordedLogitsTest() {
    hwy::SetSupportedTargetsForTest(hwy::SupportedTargets() & ~(HWY_AVX2 - 1));
  }
  ~RecordedLogitsTest() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_F(RecordedLogitsTest, ArithmeticChangesOnlyWithTheKernelVersion) {
  ASSERT_TRUE(InitializeLlama());
  Hasher logits;
  Hasher low_bit_logits;
  for (const std::string& name : GeneratedModels()) {
    const auto model = Must(Model::Load(ModelPath(name)));
    const auto executor = Must(model->CreateExecutor(kRoomyOptions));
    const int32_t tokens = name == "llama" ? 1200 : 60;  // Long contexts are summed in parts.
    for (const Logits& row : RunInChunks(*executor, SomeTokens(tokens, 1), 50)) {
      (HasLowBitWeights(name) ? low_bit_logits : logits).Add(name, std::as_bytes(std::span(row)));
    }
  }
  const std::string digest = Short(logits);
  const std::string low_bit_digest = Short(low_bit_logits);
  if (const std::string platform = Platform(); platform != kRecordedPlatform) {
    GTEST_SKIP() << "no record for platform " << platform << ", whose logits are " << digest
                 << " and " << low_bit_digest;
  }
  EXPECT_EQ(kernels::kKernelVersion, kRecordedKernelVersion) << "record the logits " << digest;
  EXPECT_EQ(digest, kRecordedLogits) << "raise kKernelVersion, unless the test models changed";
  EXPECT_EQ(kernels::kLowBitProductVersion, kRecordedLowBitVersion) << "record " << low_bit_digest;
  EXPECT_EQ(low_bit_digest, kRecordedLowBitLogits) << "raise kLowBitProductVersion";
}

TEST_F(RecordedLogitsTest, OnlyModelsWithLowBitWeightsHaveAnotherFingerprint) {
  const std::string usual = NumericsId();
  for (const char* name : {"llama-q8_0", "qwen3moe-q4_1", "llama-k-quants", "gpt-oss"}) {
    EXPECT_EQ(NumericsId(name) != usual, HasLowBitWeights(name)) << name;
  }
}

TEST_F(RecordedLogitsTest, TheFingerprintFollowsTheInstructionSet) {
  const std::string before = NumericsId();
  const std::string target(kernels::TargetName());
  EXPECT_THAT(before, testing::MatchesRegex("[0-9a-f]{12}"));
  EXPECT_EQ(NumericsId(), before);
  hwy::SetSupportedTargetsForTest(HWY_STATIC_TARGET);
  if (kernels::TargetName() == target) GTEST_SKIP() << "the kernels have only " << target;
  EXPECT_NE(NumericsId(), before);
}

}  // namespace
}  // namespace kvkeep
