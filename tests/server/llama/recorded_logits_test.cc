// Stored blocks outlive a build, so arithmetic must not change unless the fingerprint does.
#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <array>
#include <cmath>
#include <utility>

#include "lib/attention/numerics.h"
#include "lib/base/digest.h"
#include "server/llama/runtime.h"
#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

// After a deliberate change, raise a version in kernels/numerics.h and copy the new values from the
// failure. Never record new logits for old versions.
constexpr std::pair kRecordedVersions = {1, 2};
constexpr std::string_view kRecordedPlatform = "bb5d4d2ee5e44d22";
constexpr std::string_view kRecordedLogits = "25d1261d37e496aa";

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

std::string NumericsId() {
  const auto model = Must(Model::Load(ModelPath("llama")));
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
  for (const std::string& name : GeneratedModels()) {
    const auto model = Must(Model::Load(ModelPath(name)));
    const auto executor = Must(model->CreateExecutor(kRoomyOptions));
    const int32_t tokens = name == "llama" ? 1200 : 60;  // Long contexts are summed in parts.
    for (const Logits& row : RunInChunks(*executor, SomeTokens(tokens, 1), 50)) {
      logits.Add(name, std::as_bytes(std::span(row)));
    }
  }
  const std::string digest = Short(logits);
  if (const std::string platform = Platform(); platform != kRecordedPlatform) {
    GTEST_SKIP() << "no record for platform " << platform << ", whose logits are " << digest;
  }
  EXPECT_EQ(std::pair(kernels::kKernelVersion, kernels::kModelKernelVersion), kRecordedVersions)
      << "record the logits " << digest;
  EXPECT_EQ(digest, kRecordedLogits) << "raise a version, unless the test models changed";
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
