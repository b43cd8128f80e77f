#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "lib/plan/known_models.h"
#include "tools/replay/report.h"
#include "tools/replay/simulation/replica.h"
#include "tools/replay/simulation/simulate.h"

namespace kvkeep::sim {
namespace {

using testing::HasSubstr;

constexpr int64_t kSmolTokenBytes = 23'040;
constexpr int32_t kDocumentTokens = 256;
// A prompt token takes a millisecond, and a step nothing more.
constexpr std::array<Speed, 2> kFlatSpeeds = {{{128, 1000, 1000}, {1024, 1000, 1000}}};

Result<Deployment> TryDeployment(const char* model, const DeploymentOptions& options) {
  return MakeDeployment(plan::SpecOf(*plan::FindKnownModel(model)), options);
}

Deployment Smol(int64_t pool_tokens) {
  return TryDeployment("smollm2-135m",
                       {.sizing = {.hardware = {.kv_cache_bytes = pool_tokens * kSmolTokenBytes}},
                        .speeds = kFlatSpeeds})
      .value();
}

// Requests for each of the documents in turn, with eight tokens of their own.
Trace Revisits(int32_t documents, int32_t requests, double gap_seconds = 1, int32_t reply = 1) {
  Trace trace{.block_tokens = kDocumentTokens, .num_blocks = static_cast<size_t>(documents)};
  for (int32_t i = 0; i < requests; ++i) {
    trace.requests.push_back({.arrival_seconds = i * gap_seconds,
                              .input_tokens = kDocumentTokens + 8,
                              .output_tokens = reply,
                              .blocks = {static_cast<TraceBlock>(i % documents)}});
  }
  return trace;
}

sim::Run Played(const Trace& trace, const Deployment& deployment,
                Routing routing = Routing::kRandom) {
  return Simulate(trace, deployment, routing).value();
}

int64_t DocumentsHit(const Run& run) { return run.tokens.cached / kDocumentTokens; }

TEST(CostModelTest, AFitGivesTheSpeedsThatItWasMadeFrom) {
  const Layout layout = Smol(1024).layout;
  const std::array<Speed, 2> speeds = {{{4096, 396, 64.8}, {512, 580, 96.8}}};
  const CostModel cost = FitCostModel(layout, 512, speeds).value();
  for (const Speed& speed : speeds) {
    double seconds = 0;
    for (int32_t first = 0; first < speed.prompt_tokens; first += 512) {
      seconds += cost.StepTime(layout, std::array{Work{first, 512}}).count();
    }
    EXPECT_NEAR(speed.prompt_tokens / seconds, speed.prefill_tokens_per_second, 0.5);
    EXPECT_NEAR(1 / cost.StepTime(layout, std::array{Work{speed.prompt_tokens, 1}}).count(),
                speed.decode_tokens_per_second, 0.05);
  }
  EXPECT_THAT(FitCostModel(layout, 512, {{speeds[0], speeds[0]}}).error().message,
              HasSubstr("twice as long"));
}

TEST(CostModelTest, ACardReadsTheWeightsToDecodeAndMultipliesToPrefill) {
  const Deployment h100 =
      TryDeployment("llama-3-8b", {.sizing = {.hardware = {.gpu = "H100"}}}).value();
  const auto seconds = [&](Work work) {
    return h100.cost.StepTime(h100.layout, {&work, 1}).count();
  };
  EXPECT_NEAR(seconds({0, 1}), 0.002 + 2 * 7.5e9 / (0.7 * 3350e9), 1e-4);
  EXPECT_NEAR(seconds({0, 512}), 0.002 + 512 * 2 * 7.5e9 / (0.5 * 989e12), 3e-4);
}

TEST(ScaledModelTest, ItHoldsAsManyTokensAsTheRealPool) {
  for (const char* model : {"llama-3-70b", "gemma-3-27b", "gpt-oss-20b", "deepseek-v3"}) {
    const Deployment deployment =
        TryDeployment(model, {.sizing = {.hardware = {.gpu = "B300", .gpus = 16}}}).value();
    const ScaledModel scaled(deployment);
    EXPECT_EQ(scaled.layout().TokensThatFit(scaled.InPool(100 * deployment.pool_row_bytes)), 1600);
    EXPECT_EQ(scaled.layout().groups().size(), deployment.layout.groups().size());
    EXPECT_LE(scaled.layout().RowBytes(), 6 * kBlockAlignmentBytes) << model;
  }
}

TEST(ScaledModelTest, AStateTakesItsShareOfThePool) {
  const Deployment deployment =
      TryDeployment("qwen3-next-80b", {.sizing = {.hardware = {.gpu = "B300"}}}).value();
  const ScaledModel scaled(deployment);
  for (const int32_t tokens : {16, 100'000}) {
    const auto real = static_cast<double>(scaled.InPool(deployment.layout.PeakBytes(tokens, 1)));
    EXPECT_NEAR(scaled.layout().PeakBytes(tokens, 1) / real, 1, 0.05);
  }
}

TEST(SimulateTest, ARecurrentModelHitsOnlyWhileItsCheckpointsFit) {
  constexpr int64_t kStateBytes = 1 << 20;
  const LayerShape layer = {.kv_heads = 1, .key_dim = 64, .value_dim = 64};
  for (const std::vector<LayerShape>& layers : {std::vector{layer}, {}}) {
    const auto hits = [&](int64_t pool_bytes) {
      const plan::ModelSpec model = {
          .query_heads = 1, .layers = layers, .state_bytes = {kStateBytes}};
      const DeploymentOptions options = {.sizing = {.hardware = {.kv_cache_bytes = pool_bytes}},
                                         .speeds = kFlatSpeeds};
      return DocumentsHit(Played(Revisits(2, 4), MakeDeployment(model, options).value()));
    };
    EXPECT_EQ(hits(8 * kStateBytes), 2);
    EXPECT_EQ(hits(3 * kStateBytes / 2), 0);  // Though both documents' keys and values fit.
  }
}

TEST(SimulateTest, AHitWaitsOnlyForItsOwnTokens) {
  const sim::Run run = Played(Revisits(1, 2), Smol(1024));
  EXPECT_NEAR(run.ttft_seconds.at(0), 0.264, 1e-4);
  EXPECT_NEAR(run.ttft_seconds.at(1), 0.008, 1e-4);
  EXPECT_EQ(run.tokens.input, 2 * 264);
  EXPECT_EQ(run.tokens.cached, 256);
  EXPECT_EQ(run.tokens.output, 2);
}

TEST(SimulateTest, ARequestWaitsForTheStepUnderWay) {
  Deployment deployment = Smol(1024);
  deployment.rate_scale = 10;
  EXPECT_NEAR(Played(Revisits(2, 2), deployment).ttft_seconds.at(1), 2 * 0.264 - 0.1, 1e-4);
}

TEST(SimulateTest, RepliesThatOutgrowThePoolArePreempted) {
  const Trace trace = Revisits(2, 2, 0, 600);
  EXPECT_GT(Played(trace, Smol(1024)).preemptions, 0);
  EXPECT_EQ(Played(trace, Smol(1024)).tokens.output, 1200);
  EXPECT_EQ(Played(trace, Smol(2048)).preemptions, 0);
}

TEST(SimulateTest, CachedTokensCountAgainstTheContextAndThePool) {
  Trace trace = Revisits(1, 3);
  trace.requests[1].input_tokens = 8192;
  trace.requests[2].input_tokens = 1100;
  const sim::Run run = Played(trace, Smol(1024));
  EXPECT_EQ(run.too_long, 1);
  EXPECT_EQ(run.refused, 1);
  EXPECT_TRUE(std::isinf(run.ttft_seconds.at(1)));
  EXPECT_EQ(Played(trace, Smol(2048)).refused, 0);
}

TEST(SimulateTest, ATierTakesTheTimeOfItsBandwidth) {
  const Trace trace = Revisits(2, 3);
  const int64_t document_bytes = kDocumentTokens * kSmolTokenBytes;
  const int64_t rate = 20 * document_bytes;
  const Deployment bare = Smol(272);
  EXPECT_EQ(DocumentsHit(Played(trace, bare)), 0);
  for (const auto tier :
       {&Deployment::ram_bytes, &Deployment::disk_bytes, &Deployment::shared_bytes}) {
    Deployment tiered = bare;
    tiered.*tier = 3 * document_bytes;
    tiered.bandwidths = {2 * rate, rate, rate};  // RAM takes one document as it gives the other.
    const sim::Run run = Played(trace, tiered);
    EXPECT_EQ(DocumentsHit(run), 1);
    EXPECT_NEAR(run.ttft_seconds.at(2), 0.05 + 0.008, 0.004);
    tiered.*tier = document_bytes / 4;
    EXPECT_EQ(DocumentsHit(Played(trace, tiered)), 0);
  }
}

TEST(SimulateTest, RoutingByPrefixAndASharedTierComputeEachDocumentOnce) {
  const Trace trace = Revisits(4, 24);
  Deployment deployment = Smol(544);
  deployment.replicas = 4;
  EXPECT_LT(DocumentsHit(Played(trace, deployment)), 14);
  EXPECT_EQ(DocumentsHit(Played(trace, deployment, Routing::kPrefixAware)), 20);
  deployment.shared_bytes = 2048 * kSmolTokenBytes;
  EXPECT_EQ(DocumentsHit(Played(trace, deployment)), 20);
}

// Under LRU, a loop that is longer than the disk would have no hit.
TEST(SimulateTest, TheDiskKeepsPartOfALoopThatDoesNotFit) {
  Deployment deployment = Smol(kDocumentTokens + 32);
  deployment.disk_bytes = kSmolTokenBytes * 5 * kDocumentTokens;
  EXPECT_GT(DocumentsHit(Played(Revisits(8, 96), deployment)), 25);
}

TEST(SimulateTest, OnePopularPrefixIsSpreadOverTheReplicas) {
  const Trace trace = Revisits(1, 1);
  Router router(Routing::kPrefixAware, 2, trace);
  int32_t on_second = 0;
  for (int32_t i = 0; i < 20; ++i) on_second += router.Route(trace.requests[0]);
  EXPECT_EQ(on_second, 10);
}

TEST(SimulateTest, TheSmallestPoolHoldsEveryDocument) {
  const Trace trace = Revisits(2, 40);
  for (const int64_t given_tokens : {64, 100'000}) {
    EXPECT_EQ(SmallestPoolBytes(trace, Smol(given_tokens), Routing::kRandom, Seconds(0.01)).value(),
              (2 * kDocumentTokens + 16) * kSmolTokenBytes);
  }
  EXPECT_EQ(SmallestPoolBytes(trace, Smol(1024), Routing::kRandom, Seconds(0.005)).value(),
            std::nullopt);
}

TEST(SimulateTest, WhatCannotBeSimulatedIsNamed) {
  const auto refusal = [](const char* model, const DeploymentOptions& options) {
    return TryDeployment(model, options).error().message;
  };
  EXPECT_THAT(refusal("llama-3-8b", {}), HasSubstr("give --gpu, "));
  EXPECT_THAT(refusal("llama-3-8b", {.sizing = {.hardware = {.kv_cache_bytes = 1 << 30}}}),
              HasSubstr("--speed"));
  EXPECT_THAT(refusal("llama-3-70b", {.sizing = {.hardware = {.gpu = "H100"}}}),
              HasSubstr("no memory for KV"));
  plan::ModelSpec sparse = plan::SpecOf(*plan::FindKnownModel("llama-3-8b"));
  sparse.side_caches = {{.dim = 128, .is_index = true}};
  EXPECT_THAT(MakeDeployment(sparse, {.sizing = {.hardware = {.gpu = "B300"}}}).error().message,
              HasSubstr("sparse attention"));
  Trace vast = Revisits(1, 1);
  vast.num_blocks = 1 << 20;
  EXPECT_THAT(Simulate(vast, Smol(1 << 25), Routing::kRandom).error().message,
              HasSubstr("over the limit of 4"));
}

TEST(PricesTest, AHitRateOf82PercentAtHalfPriceSaves41PercentOfInput) {
  const Bill bill = BillFor({1'000'000, 820'000, 250'000}, {2.5, 1.25, 10});
  EXPECT_DOUBLE_EQ(bill.input_saving, 0.41);
  EXPECT_DOUBLE_EQ(bill.without_cache, 5);
  EXPECT_DOUBLE_EQ(bill.with_cache, 3.975);
  EXPECT_DOUBLE_EQ(bill.saving, 0.205);
}

}  // namespace
}  // namespace kvkeep::sim
