// Stored blocks outlive a build, so arithmetic must not change unless the fingerprint does.
#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <cmath>
#include <utility>

#include "lib/attention/numerics.h"
#include "lib/base/digest.h"
#include "server/llama/runtime.h"
#include "server/llama/scratch_sequence.h"
#include "server/llama/test_models.h"
#include "server/scan/scan.h"

// The last bits of libm's float functions vary with its version and with the CPU. These take their
// place throughout this program, ggml included. The double functions vary too, but by far too
// little to show in a float. NOLINTBEGIN(readability-identifier-naming)
extern "C" {
float sinf(float x) noexcept { return static_cast<float>(std::sin(double{x})); }
float cosf(float x) noexcept { return static_cast<float>(std::cos(double{x})); }
float expf(float x) noexcept { return static_cast<float>(std::exp(double{x})); }
float logf(float x) noexcept { return static_cast<float>(std::log(double{x})); }
float tanhf(float x) noexcept { return static_cast<float>(std::tanh(double{x})); }
float powf(float x, float y) noexcept { return static_cast<float>(std::pow(double{x}, double{y})); }
void sincosf(float x, float* sine, float* cosine) noexcept {
  *sine = sinf(x);
  *cosine = cosf(x);
}
}
// NOLINTEND(readability-identifier-naming)

namespace kvkeep {
namespace {

// After a deliberate change, raise a version in lib/attention/numerics.h and copy the new values
// from the failure. Never record new logits for old versions.
constexpr std::pair kRecordedVersions = {2, 3};
constexpr std::string_view kRecordedLogits = "8f0524f301aa71df";
// Hybrids' logits may change with those versions too, or with the one in server/scan/scan.h.
constexpr int32_t kRecordedScanVersion = 1;
constexpr std::string_view kRecordedHybridBits = "7e4ae4659115b43b";

std::string NumericsId(const std::string& name = "llama") {
  return Must(SharedModel(name).CreateExecutor(kRoomyOptions))->info().numerics_id;
}

// The kernels are held to AVX2, and the ggml of environment.yml has one code path for every x86-64
// CPU. So one record serves every machine that has AVX2.
class RecordedLogitsTest : public testing::Test {
 protected:
  RecordedLogitsTest() {
    hwy::SetSupportedTargetsForTest(hwy::SupportedTargets() & ~(HWY_AVX2 - 1));
  }
  ~RecordedLogitsTest() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_F(RecordedLogitsTest, ArithmeticChangesOnlyWithTheKernelVersion) {
  if (kernels::TargetName() != "AVX2") GTEST_SKIP() << "this CPU or this build has no AVX2 kernels";
  ASSERT_TRUE(InitializeLlama());
  Hasher logits;
  for (const std::string& name : GeneratedModels()) {
    const auto executor = Must(SharedModel(name).CreateExecutor(kRoomyOptions));
    const int32_t tokens = name == "llama" ? 1200 : 60;  // Long contexts are summed in parts.
    for (const Logits& row : RunInChunks(*executor, SomeTokens(tokens, 1), 50)) {
      logits.Add(name, std::as_bytes(std::span(row)));
    }
  }
  const std::string digest = ToHex(logits.Finish()).substr(0, 16);
  EXPECT_EQ(std::pair(kernels::kKernelVersion, kernels::kModelKernelVersion), kRecordedVersions)
      << "record the logits " << digest;
  EXPECT_EQ(digest, kRecordedLogits)
      << "raise a version, unless the test models or ggml changed; ggml is " << GgmlBuild();
}

// A stored checkpoint is read as it is, so the order of its floats counts too.
TEST_F(RecordedLogitsTest, StatesChangeOnlyWithTheScanVersion) {
  if (kernels::TargetName() != "AVX2") GTEST_SKIP() << "this CPU or this build has no AVX2 kernels";
  Hasher bits;
  for (const char* name : {"jamba", "lfm2", "granitehybrid", "nemotron_h", "qwen3next", "qwen35",
                           "plamo2", "kimi-linear"}) {
    const auto executor = Must(SharedModel(name).CreateExecutor(kRoomyOptions));
    const ScratchSequence sequence(executor->info().layout, SomeTokens(60, 1));
    const StepSequence all = sequence.Chunk(0, sequence.size());
    bits.Add(name, std::as_bytes(Must(executor->Execute({&all, 1})).front()));
    bits.Add("state", sequence.state());
  }
  const std::string digest = ToHex(bits.Finish()).substr(0, 16);
  EXPECT_EQ(kernels::kScanKernelVersion, kRecordedScanVersion) << "record the bits " << digest;
  EXPECT_EQ(digest, kRecordedHybridBits)
      << "raise a version, unless the test models or ggml changed";
}

TEST_F(RecordedLogitsTest, OnlyModelsWithStateHaveTheScansInTheirFingerprint) {
  EXPECT_EQ(NumericsId("qwen2"), NumericsId("llama"));
  EXPECT_EQ(NumericsId("mamba2"), NumericsId("lfm2"));
  EXPECT_NE(NumericsId("lfm2"), NumericsId("llama"));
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
