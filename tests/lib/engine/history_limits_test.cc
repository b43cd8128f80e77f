// What an engine remembers of past traffic is bounded by the size of its caches.
#include <gtest/gtest.h>

#include <chrono>
#include <memory>
#include <optional>
#include <span>

#include "lib/base/instant.h"
#include "lib/engine/factory.h"
#include "support/fake_executor.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

class SingleTokenDecoder final : public Decoder {
 public:
  Choice Next(std::span<const float> /*logits*/) override { return {.stop = true}; }
  void Finish(const Outcome& /*outcome*/) override {}
};

// Of the first of 50 prompts, which make 1.5 MiB of history, once all their blocks have expired.
MissReason ReasonForTheOldestPrompt(int64_t kv_cache_bytes) {
  constexpr int32_t kPromptTokens = 1600;
  FakeExecutor executor;
  const std::unique_ptr<Engine> engine =
      Engine::Create(executor,
                     {.kv_cache_bytes = kv_cache_bytes, .cache_ttl = std::chrono::seconds(1)})
          .value();
  for (uint32_t seed = 0; seed < 50; ++seed) {
    EXPECT_TRUE(engine->Submit({.prompt = Prompt(seed, kPromptTokens),
                                .decoder = std::make_unique<SingleTokenDecoder>()}));
  }
  const Instant arrived = Engine::Clock::now();
  while (engine->Step(arrived)) {
  }
  EXPECT_EQ(engine->stats().computed_tokens, 50 * kPromptTokens);

  std::optional<Explanation> answer;
  EXPECT_TRUE(engine->Explain({.prompt = Prompt(0, kPromptTokens)},
                              [&](const Explanation& explanation) { answer = explanation; }));
  engine->Step(arrived + std::chrono::hours(1));
  return answer.value().misses.at(0).reason;
}

TEST(HistoryLimits, ASmallCacheForgetsPromptsThatALargerOneRemembers) {
  EXPECT_EQ(ReasonForTheOldestPrompt(int64_t{16} << 20), MissReason::kNeverSeen);
  EXPECT_EQ(ReasonForTheOldestPrompt(int64_t{64} << 20), MissReason::kExpired);
}

TEST(HistoryLimits, FollowThePoolAndLocalTiersBetweenAFloorAndACeiling) {
  EngineOptions options{.kv_cache_bytes = 1 << 20};
  EXPECT_EQ(HistoryLimitsFor(options).prompt_bytes, 1 << 20);
  EXPECT_EQ(HistoryLimitsFor(options).evicted_keys, 4096U);
  options.tiers.ram_bytes = 127 << 20;
  EXPECT_EQ(HistoryLimitsFor(options).prompt_bytes, 8 << 20);
  EXPECT_EQ(HistoryLimitsFor(options).evicted_keys, 32768U);
  options.tiers.disk_directory = "cache";
  options.tiers.disk_bytes = int64_t{1} << 40;
  EXPECT_EQ(HistoryLimitsFor(options).prompt_bytes, 32 << 20);
  EXPECT_EQ(HistoryLimitsFor(options).evicted_keys, 131072U);
}

}  // namespace
}  // namespace kvkeep
