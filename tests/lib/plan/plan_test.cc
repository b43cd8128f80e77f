#include "lib/plan/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "lib/plan/config.h"
#include "lib/plan/configs.h"
#include "lib/plan/footprint.h"
#include "lib/plan/known_models.h"
#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep::plan {
namespace {

using testing::HasSubstr;

constexpr int64_t kGiB = int64_t{1} << 30;
constexpr int64_t kGB = 1'000'000'000;

Result<Plan> TryPlan(std::string_view name, const PlanOptions& options) {
  return MakePlan(SpecOf(*FindKnownModel(name)), options);
}

Plan PlanOf(std::string_view name, const PlanOptions& options) {
  return TryPlan(name, options).value();
}

PlanOptions FourCards(int64_t unit) {
  return {
      .context_tokens = 4096,
      .hardware = {
          .gpu_memory_bytes = 80 * unit, .gpus = 4, .headroom = 0.1, .weight_bytes = 140 * unit}};
}

const Alternative& Row(const Plan& plan, std::string_view id) {
  return plan.alternatives.at(std::ranges::find(plan.alternatives, id, &Alternative::id) -
                              plan.alternatives.begin());
}

TEST(PlanTest, SizesOfLlama70b) {
  const Plan plan = PlanOf("llama-3-70b", {.context_tokens = 4096, .users = 32});
  EXPECT_EQ(plan.bytes_per_user, 1'342'177'280);
  EXPECT_EQ(plan.total_bytes, 42'949'672'960);
  EXPECT_FALSE(plan.capacity);
  EXPECT_EQ(PlanOf("llama-3-70b", FourCards(kGiB)).capacity->max_users, 129);
  EXPECT_EQ(PlanOf("llama-3-70b", FourCards(kGiB)).capacity->users_at_watermark, 114);
  EXPECT_EQ(PlanOf("llama-3-70b", FourCards(kGB)).capacity->max_users, 120);
}

TEST(PlanTest, UtilizationIsAShareOfAllMemory) {
  PlanOptions options = FourCards(kGiB);
  options.hardware.headroom.reset();
  EXPECT_EQ(PlanOf("llama-3-70b", options).hardware.pool_bytes, (72 - 35) * kGiB);
  EXPECT_EQ(PlanOf("llama-3-70b", options).capacity->max_users, 118);
  options.hardware.gpus = 1;
  EXPECT_EQ(PlanOf("llama-3-70b", options).capacity->max_users, 0);
}

TEST(PlanTest, TheQuotedFigureForLlama2HoldsOnlyWith64KvHeads) {
  std::string config(kLlama70b);
  config.replace(config.find("heads\": 8"), 9, "heads\": 64");
  const auto plan = [&](int32_t tokens) {
    return MakePlan(ParseConfig(config).value(), {.context_tokens = tokens}).value();
  };
  EXPECT_EQ(plan(1).bytes_per_token, 2'621'440);
  EXPECT_NEAR(plan(32'000).bytes_per_user / 1e9, 83.9, 0.05);
  EXPECT_NEAR(plan(128'000).bytes_per_user / 1e9, 335.5, 0.05);
}

TEST(PlanTest, WindowsStopGrowing) {
  const Plan gemma = MakePlan(ParseConfig(kGemma27b).value(), {}).value();
  EXPECT_EQ(gemma.options.context_tokens, 131'072);
  EXPECT_EQ(gemma.bytes_per_token_past_window, 81'920);
  EXPECT_EQ(gemma.bytes_per_user, 11'173'625'856);
  EXPECT_EQ(gemma.allocated_bytes_per_user, 11'173'625'856 + int64_t{16} * (507'904 - 81'920));
  EXPECT_EQ(PlanOf("gemma-3-27b", {.context_tokens = 512}).bytes_per_user, 512 * 507'904);
  EXPECT_EQ(PlanOf("gpt-oss-20b", {}).bytes_per_token_past_window, 24'576);
}

TEST(PlanTest, FixedStateCountsForEachUser) {
  EXPECT_EQ(PlanOf("qwen3-next-80b", {.context_tokens = 1024}).bytes_per_user,
            1024 * 24'576 + 79'036'416);
}

TEST(PlanTest, ASharedPrefixOfAHybridTakesOneCheckpoint) {
  const Plan plan =
      PlanOf("qwen3-next-80b", {.context_tokens = 1024, .users = 10, .shared_prefix_tokens = 512});
  EXPECT_EQ(plan.checkpoint_bytes, 79'036'416);
  EXPECT_EQ(plan.total_bytes, 11 * (int64_t{512} * 24'576 + plan.checkpoint_bytes));
}

TEST(PlanTest, ATierHoldsEveryCheckpointOfAUser) {
  const auto in_ram = [](const char* name) {
    const Plan plan = PlanOf(name, {.context_tokens = 8000, .ram_cache_bytes = 100 * kGiB});
    const auto ram = std::ranges::find(plan.alternatives, "ram_cache", &Alternative::id);
    EXPECT_EQ(ram->kept_users, 100 * kGiB / ram->bytes_per_user);
    return ram->bytes_per_user;
  };
  // Four along the prompt, one at its end, and one at the reply's.
  EXPECT_EQ(in_ram("qwen3-next-80b"), 8000 * 24'576 + 6 * 79'036'416);
  EXPECT_EQ(in_ram("llama-3-8b"), 8000 * 131'072);
}

TEST(PlanTest, WithNoAttentionAUserTakesOneStateAtAnyLength) {
  const ModelSpec model = {.state_bytes = {40'000, 40'000}};
  const Plan plan = MakePlan(model, {.hardware = {.kv_cache_bytes = 10 * 81'920}}).value();
  EXPECT_EQ(plan.bytes_per_user, 80'000);
  EXPECT_EQ(plan.allocated_bytes_per_user, 81'920);
  EXPECT_EQ(plan.capacity->max_users, 10);
  EXPECT_EQ(plan.capacity->longest_context, kMaxContextTokens);
  EXPECT_EQ(FootprintOf(plan, {}, 2)->HeldBytes(1), 40'960);
  EXPECT_THAT(MakePlan(model, {.hardware = {.gpus = 3}}).error().message,
              HasSubstr("may be 1, 2, 4, 8"));
}

TEST(PlanTest, CardsShareHeadsAndCopyWhatCannotBeShared) {
  const auto per_card = [](const char* name, int32_t cards) {
    return PlanOf(name, {.hardware = {.tensor_parallel_size = cards}}).bytes_per_token_per_gpu;
  };
  EXPECT_EQ(per_card("llama-3-70b", 4), 81'920);
  EXPECT_EQ(per_card("llama-3-70b", 8), 40'960);
  EXPECT_EQ(per_card("llama-3-70b", 16), 40'960);
  EXPECT_EQ(per_card("deepseek-v3", 8), 70'272);

  PlanOptions options = FourCards(kGiB);
  options.hardware.tensor_parallel_size = 4;
  options.hardware.gpus = 8;
  EXPECT_EQ(PlanOf("llama-3-70b", options).capacity->max_users, 2 * 129);
}

TEST(PlanTest, CardsNeededAndLongestContextAgreeWithTheUsersThatFit) {
  PlanOptions options = FourCards(kGiB);
  options.users = 129;
  EXPECT_EQ(PlanOf("llama-3-70b", options).cards_needed.at(0).cards(), 4);
  EXPECT_EQ(PlanOf("llama-3-70b", options).capacity->longest_context, 4112);
  options.users = 130;
  EXPECT_EQ(PlanOf("llama-3-70b", options).cards_needed.at(0).cards(), 8);
  EXPECT_EQ(PlanOf("llama-3-70b", options).capacity->longest_context, 4080);
}

TEST(PlanTest, ASharedPrefixIsStoredOnce) {
  const Plan plan =
      PlanOf("llama-3-70b", {.context_tokens = 2512, .users = 100, .shared_prefix_tokens = 2000});
  EXPECT_EQ(plan.total_bytes, int64_t{2000 + 100 * 512} * 327'680);
}

TEST(PlanTest, AlternativesShowWhatEachAdds) {
  PlanOptions options = FourCards(kGiB);
  options.ram_cache_bytes = 125 * kGiB;
  options.disk_cache_bytes = 1250 * kGiB;
  const Plan plan = PlanOf("llama-3-70b", options);
  EXPECT_EQ(Row(plan, "unpaged").running_users, 64);
  EXPECT_EQ(Row(plan, "f16").running_users, 129);
  EXPECT_EQ(Row(plan, "fp8").running_users, 253);
  EXPECT_EQ(Row(plan, "shared_prefix").running_users, 258);
  EXPECT_TRUE(Row(plan, "shared_prefix").is_example);
  EXPECT_EQ(Row(plan, "ram_cache").running_users, 129);
  EXPECT_EQ(Row(plan, "ram_cache").kept_users, 229);
  EXPECT_EQ(Row(plan, "disk_cache").kept_users, 1000);
}

TEST(PlanTest, OptionsThatContradictAreNamed) {
  const auto refusal = [](const HardwareOptions& hardware) {
    const Result<Plan> plan = TryPlan("llama-3-70b", {.hardware = hardware});
    return plan ? "accepted" : plan.error().message;
  };
  EXPECT_THAT(refusal({.gpus = 3}), HasSubstr("may be 1, 2, 4, 8, 16, 32, 64"));
  EXPECT_THAT(refusal({.gpus = 6, .tensor_parallel_size = 4}), HasSubstr("no multiple"));
  EXPECT_THAT(refusal({.gpu = "H100", .gpu_memory_bytes = kGiB}), HasSubstr("only one"));
  EXPECT_THAT(refusal({.gpu_memory_utilization = 0.9, .headroom = 0.1}), HasSubstr("not both"));
  EXPECT_THAT(refusal({.gpu_memory_bytes = 80}), HasSubstr("with a unit"));
  EXPECT_THAT(refusal({.gpu = "H1000"}), HasSubstr("H100, "));
  EXPECT_THAT(refusal({.weight_dtype = "q4"}), HasSubstr("--weight-dtype"));
  EXPECT_EQ(refusal({.gpu = "NVIDIA H100 80GB HBM3", .weight_dtype = "FP8"}), "accepted");
  EXPECT_THAT(MakePlan(ParseConfig(kJamba).value(), {.hardware = {.gpu = "h100"}}).error().message,
              HasSubstr("give --weights: 'vocab_size' is required"));
}

// Whether the engine runs that many users to the end of their context at once, with no preemption.
bool AllRunTogether(const Layout& layout, int64_t pool_bytes, int64_t users, Usage usage) {
  constexpr int32_t kReplyTokens = 40;
  FakeEngine engine({.kv_cache_bytes = pool_bytes, .max_num_batched_tokens = 4096}, {},
                    FakeExecutor(layout));
  engine.Ask(Prompt(0, usage.shared_tokens + 1), 1);
  for (uint32_t user = 1; user <= users; ++user) {
    engine.Submit(Join(Prompt(0, usage.shared_tokens),
                       Prompt(user, usage.context_tokens - usage.shared_tokens - kReplyTokens)),
                  kReplyTokens);
  }
  const int64_t steps_before = engine.stats().steps;
  engine.RunAll();
  return engine.stats().preemptions == 0 && engine.stats().steps - steps_before < kReplyTokens + 8;
}

TEST(PlanTest, TheEngineRunsThePlannedUsersAndNoMore) {
  const Layout layout = FakeLayout();
  const ModelSpec model{.query_heads = 1, .layers = {layout.layers().front().shape}};
  const Footprint footprint = Footprint::Create(model, {}).value();
  for (const Usage usage : {Usage{160}, Usage{160, 70}}) {
    const int64_t pool_bytes = footprint.BytesFor(5, usage);
    EXPECT_EQ(footprint.UsersThatFit(pool_bytes, usage), 5);
    EXPECT_TRUE(AllRunTogether(layout, pool_bytes, 5, usage));
    EXPECT_FALSE(AllRunTogether(layout, pool_bytes - kBlockAlignmentBytes, 5, usage));
  }
}

}  // namespace
}  // namespace kvkeep::plan
