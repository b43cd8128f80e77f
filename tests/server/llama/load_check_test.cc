// The checks at load, against kernels that are wrong on purpose. The linker sends the executor's
// calls through the wrappers below.
#include <gmock/gmock.h>

#include <set>
#include <vector>

#include "lib/attention/attention.h"
#include "server/llama/test_models.h"
#include "server/matmul/product.h"
#include "server/scan/scan.h"

namespace kvkeep {

using kernels::Attention;
using kernels::Convolution;
using kernels::DeltaRule;
using kernels::Product;
using kernels::SelectiveScan;
using kernels::Team;

void RealMultiply(const Product&, std::span<std::byte>, Team&) asm("__real_" KVKEEP_MULTIPLY);
void FaultyMultiply(const Product&, std::span<std::byte>, Team&) asm("__wrap_" KVKEEP_MULTIPLY);
void RealAttend(const Attention&, std::span<std::byte>, Team&) asm("__real_" KVKEEP_ATTEND);
void FaultyAttend(const Attention&, std::span<std::byte>, Team&) asm("__wrap_" KVKEEP_ATTEND);
void RealNorm(const float*, int64_t, float, float*) asm("__real_" KVKEEP_NORM);
void FaultyNorm(const float*, int64_t, float, float*) asm("__wrap_" KVKEEP_NORM);
void RealConvolve(const Convolution&, Team&) asm("__real_" KVKEEP_CONVOLVE);
void FaultyConvolve(const Convolution&, Team&) asm("__wrap_" KVKEEP_CONVOLVE);
void RealScan(const SelectiveScan&, Team&) asm("__real_" KVKEEP_SCAN);
void FaultyScan(const SelectiveScan&, Team&) asm("__wrap_" KVKEEP_SCAN);
void RealDelta(const DeltaRule&, Team&) asm("__real_" KVKEEP_DELTA);
void FaultyDelta(const DeltaRule&, Team&) asm("__wrap_" KVKEEP_DELTA);

namespace {

using testing::AllOf;
using testing::HasSubstr;

enum class Fault {
  kNone,
  kLastTokenLost,
  kRoundsByBatch,
  kLongProduct,
  kLongAttention,
  kScale,
  kSoftCap,
  kAlibi,
  kSinks,
  kEpsilon,
  kLastTapLost,
  kOneGroup,
  kStateForgotten,
  kStateByBatch
};

Fault fault = Fault::kNone;
std::set<const std::byte*>* multiplied = nullptr;  // If set, gets each matrix of a tuned product.
std::set<const std::byte*> joined_matrices;  // Those of them that were joined to an earlier one.

std::string ErrorWith(Fault injected, const std::string& name) {
  EXPECT_TRUE(Must(Model::Load(ModelPath(name)))->CreateExecutor(kRoomyOptions));
  const auto model = Must(Model::Load(ModelPath(name)));
  fault = injected;
  const auto executor = model->CreateExecutor(kRoomyOptions);
  EXPECT_EQ(model->CreateExecutor(kRoomyOptions).has_value(), executor.has_value());
  fault = Fault::kNone;
  return executor ? "no error" : executor.error().message;
}

TEST(LoadCheckTest, RefusesAWrongProduct) {
  for (const char* name : {"llama", "llama-q8_0", "llama-k-quants"}) {
    EXPECT_THAT(ErrorWith(Fault::kLastTokenLost, name),
                AllOf(HasSubstr("this llama model"), HasSubstr("(MUL_MAT) differs")));
  }
}

TEST(LoadCheckTest, RefusesWrongAttention) {
  for (const auto& [injected, name] : {std::pair{Fault::kScale, "llama"},
                                       {Fault::kSoftCap, "gemma2"},
                                       {Fault::kAlibi, "bloom"},
                                       {Fault::kSinks, "gpt-oss"}}) {
    EXPECT_THAT(ErrorWith(injected, name),
                AllOf(HasSubstr(name), HasSubstr("(FLASH_ATTN_EXT) differs")));
  }
}

TEST(LoadCheckTest, RefusesAWrongRowOperation) {
  EXPECT_THAT(ErrorWith(Fault::kEpsilon, "llama"), HasSubstr("(RMS_NORM) differs"));
}

TEST(LoadCheckTest, RefusesAWrongRecurrence) {
  EXPECT_THAT(ErrorWith(Fault::kLastTapLost, "lfm2"), HasSubstr("(SSM_CONV) differs"));
  EXPECT_THAT(ErrorWith(Fault::kOneGroup, "mamba2"), HasSubstr("(SSM_SCAN) differs"));
  EXPECT_THAT(ErrorWith(Fault::kOneGroup, "qwen3next"), HasSubstr("(GATED_DELTA_NET) differs"));
}

TEST(LoadCheckTest, RefusesAStateThatDoesNotCarryAllFromStepToStep) {
  EXPECT_THAT(ErrorWith(Fault::kStateForgotten, "mamba2"), HasSubstr("its logits depend on how"));
  EXPECT_THAT(ErrorWith(Fault::kStateByBatch, "mamba2"), HasSubstr("state depends on how"));
}

TEST(LoadCheckTest, RefusesRoundingThatDependsOnTheBatch) {
  EXPECT_THAT(ErrorWith(Fault::kRoundsByBatch, "llama"), HasSubstr("how tokens are batched"));
}

TEST(LoadCheckTest, RefusesAKernelThatIsWrongOnlyForLongBatches) {
  EXPECT_THAT(ErrorWith(Fault::kLongProduct, "llama"), HasSubstr("self-test"));
  EXPECT_THAT(ErrorWith(Fault::kLongAttention, "llama"), HasSubstr("self-test"));
}

size_t MatricesOnTunedKernels(const std::string& name) {
  const auto model = Must(Model::Load(ModelPath(name)));
  const auto executor = Must(model->CreateExecutor(kRoomyOptions));
  std::set<const std::byte*> matrices;
  multiplied = &matrices;
  joined_matrices.clear();
  // Single tokens too, since the last layer's experts see only those whose logits are wanted.
  RunInChunks(*executor, SomeTokens(60, 1), 1);
  multiplied = nullptr;
  return matrices.size();
}

TEST(TunedKernelsTest, JoinProductsOfOneInput) {
  EXPECT_EQ(MatricesOnTunedKernels("llama-q8_0"), 1 + 2 * 7);
  // In each layer, the feed-forward's second matrix, and at least one of attention's.
  EXPECT_GE(joined_matrices.size(), 2 * 2);
}

TEST(TunedKernelsTest, RunEveryExpertAndEveryHeadOfLatentAttention) {
  constexpr int kOutput = 1;
  constexpr int kFeedForward = 3;
  constexpr int kExperts = 1 + 4 * kFeedForward;  // With the router.
  constexpr int kLatentAttention = 4 + 2 * 4;     // Two matrices for each of four heads.
  for (const char* name : {"qwen3moe", "gpt-oss"}) {
    EXPECT_EQ(MatricesOnTunedKernels(name), kOutput + 2 * (4 + kExperts)) << name;
  }
  for (const char* name : {"deepseek2", "deepseek2-q8_0"}) {
    EXPECT_EQ(MatricesOnTunedKernels(name),
              kOutput + 2 * (kLatentAttention + kFeedForward) + kExperts);
  }
  // Q4_1 has no tuned kernel; the routers are F32.
  EXPECT_EQ(MatricesOnTunedKernels("qwen3moe-q4_1"), 2);
}

}  // namespace

void FaultyMultiply(const Product& product, std::span<std::byte> scratch, Team& team) {
  if (multiplied != nullptr) {
    multiplied->insert(product.weights.data);
    kernels::WeightShape before = product.weights.shape;
    for (const kernels::JoinedOutputs& later : product.joined) {
      before.rows = later.first_row;
      joined_matrices.insert(product.weights.data + PackedBytes(before));
      multiplied->insert(product.weights.data + PackedBytes(before));
    }
  }
  Product changed = product;
  if (fault == Fault::kLastTokenLost && product.tokens > 1) --changed.tokens;
  if (fault == Fault::kLongProduct && product.tokens > 48) --changed.tokens;
  RealMultiply(changed, scratch, team);
  if (fault == Fault::kRoundsByBatch && product.tokens == 1) *product.outputs.at(0) *= 1.0001F;
}

void FaultyAttend(const Attention& attention, std::span<std::byte> scratch, Team& team) {
  Attention changed = attention;
  if (fault == Fault::kScale) changed.scale *= 2;
  if (fault == Fault::kSoftCap) changed.soft_cap = 0;
  if (fault == Fault::kAlibi) changed.max_alibi_bias = 0;
  if (fault == Fault::kSinks) changed.sinks = nullptr;
  const bool is_long = !attention.sequences.empty() && attention.sequences[0].tokens > 48;
  if (fault == Fault::kLongAttention && is_long) changed.scale *= 2;
  RealAttend(changed, scratch, team);
}

void FaultyConvolve(const Convolution& convolution, Team& team) {
  Convolution changed = convolution;
  if (fault == Fault::kLastTapLost) --changed.width;
  RealConvolve(changed, team);
}

void FaultyScan(const SelectiveScan& scan, Team& team) {
  if (fault == Fault::kNone) return RealScan(scan, team);
  SelectiveScan changed = scan;
  std::vector sequences(scan.sequences.begin(), scan.sequences.end());
  changed.sequences = sequences;
  if (fault == Fault::kOneGroup) changed.groups = 1;
  if (fault == Fault::kStateForgotten) sequences[0].before = nullptr;
  RealScan(changed, team);
  if (fault == Fault::kStateByBatch && sequences[0].tokens == 1) *sequences[0].after *= 1.0001F;
}

void FaultyDelta(const DeltaRule& rule, Team& team) {
  DeltaRule changed = rule;
  if (fault == Fault::kOneGroup) changed.keys.head_stride = 0;
  RealDelta(changed, team);
}

void FaultyNorm(const float* input, int64_t size, float epsilon, float* output) {
  RealNorm(input, size, fault == Fault::kEpsilon ? 1 : epsilon, output);
}

}  // namespace kvkeep
