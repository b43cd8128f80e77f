// What the whole engine keeps and writes on a real disk that is full.
#include <gtest/gtest.h>

#include <chrono>
#include <filesystem>
#include <thread>

#include "kvkeep/engine.h"
#include "support/fake_engine.h"
#include "support/prompts.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

// Chats that come back, each after more one-off prompts than the disk holds.
class Flood {
 public:
  static constexpr int kChats = 4;

  struct Round {
    int hits = 0;
    int64_t written_bytes = 0;
    int64_t declined_blocks = 0;
  };

  Flood(const Layout& layout, EvictionPolicyKind policy, int64_t disk_bytes = 1 << 20)
      : executor_(layout),
        options_{.kv_cache_bytes = BytesFor(2 * kPromptTokens, layout) + 4 * layout.StateBytes(),
                 .tiers = {.disk_directory = root_.path() / "cache",
                           .disk_bytes = disk_bytes,
                           .state_directory = root_.path() / "state",
                           .timeout = std::chrono::minutes(1)},
                 .eviction_policy = policy} {
    Restart();
  }

  void Restart() {
    engine_.reset();
    engine_ = Engine::Create(executor_, options_).value();
  }

  // Returns whether all of it hit that can.
  bool Ask(uint32_t seed, CacheRetention retention = {}) {
    const auto reply = std::make_shared<Reply>();
    EXPECT_TRUE(engine_->Submit({.prompt = Prompt(seed, kPromptTokens),
                                 .max_tokens = 1,
                                 .decoder = std::make_unique<GreedyDecoder>(reply),
                                 .retention = retention}));
    for (int idle_steps = 0; idle_steps < 2;) {
      if (!engine_->Step(Engine::Clock::now())) std::this_thread::sleep_for(kPause);
      idle_steps = reply->outcome && disk().pending_blocks == 0 ? idle_steps + 1 : 0;
    }
    return reply->outcome->cached_tokens == kPromptTokens - 1;
  }

  // Returns the last.
  Round Run(int rounds) {
    Round round;
    while (rounds-- > 0) {
      const TierStats before = disk();
      round.hits = 0;
      for (int chat = 0; chat < kChats; ++chat) {
        round.hits += Ask(chat) ? 1 : 0;
        for (int i = 0; i < 9; ++i) Ask(++last_seed_);
      }
      round.written_bytes = disk().written_bytes - before.written_bytes;
      round.declined_blocks = disk().declined_blocks - before.declined_blocks;
    }
    return round;
  }

  bool HasSaved() const { return exists(options_.tiers.state_directory / "eviction-v1"); }

 private:
  static constexpr int32_t kPromptTokens = 8 * 16 + 1;
  static constexpr std::chrono::microseconds kPause{50};

  TierStats disk() const { return engine_->stats().tiers.front(); }

  TempDir root_;
  FakeExecutor executor_;
  EngineOptions options_;
  std::unique_ptr<Engine> engine_;
  uint32_t last_seed_ = kChats;
};

TEST(FullDisk, KeepsChatsThroughAFloodAndWritesLessThanLru) {
  for (const Layout& layout :
       {FakeLayout(), FakeLayout({{}, {AttentionSpan::Kind::kSliding, 24}}), HybridFakeLayout()}) {
    SCOPED_TRACE(layout.num_groups());
    const Flood::Round lru = Flood(layout, EvictionPolicyKind::kLru).Run(2);
    EXPECT_EQ(lru.hits, 0);
    EXPECT_EQ(lru.declined_blocks, 0);

    Flood flood(layout, EvictionPolicyKind::kDefault);
    const Flood::Round learned = flood.Run(11);
    EXPECT_EQ(learned.hits, Flood::kChats);
    EXPECT_LT(learned.written_bytes, lru.written_bytes * 2 / 3);
    EXPECT_GT(learned.declined_blocks, 0);

    // A one-off prompt is written all the same, if it is retained.
    flood.Ask(1'000'001, {.time = std::chrono::hours(1)});
    flood.Restart();
    EXPECT_TRUE(flood.Ask(1'000'001));
    for (int chat = 0; chat < Flood::kChats; ++chat) EXPECT_TRUE(flood.Ask(chat));
  }
}

TEST(FullDisk, EverythingIsWrittenWhileThereIsRoom) {
  const Flood::Round lru = Flood(FakeLayout(), EvictionPolicyKind::kLru, 64 << 20).Run(2);
  const Flood::Round learned = Flood(FakeLayout(), EvictionPolicyKind::kDefault, 64 << 20).Run(5);
  EXPECT_EQ(learned.hits, Flood::kChats);
  EXPECT_EQ(learned.written_bytes, lru.written_bytes);
  EXPECT_EQ(learned.declined_blocks, 0);
}

TEST(FullDisk, OnlyALongRunSavesWhatItLearned) {
  Flood flood(FakeLayout(), EvictionPolicyKind::kDefault);
  for (const int turns : {20, 300}) {
    for (int turn = 0; turn < turns; ++turn) flood.Ask(0);
    flood.Restart();
    EXPECT_EQ(flood.HasSaved(), turns == 300);
  }
}

TEST(FullDisk, AStoreThatFollowsRequestsHearsOfTheEndOfEach) {
  for (const bool follows : {false, true}) {
    const FakeTiers tiers{.remote = std::make_shared<FakeStorage>()};
    tiers.remote->follows_requests = follows;
    FakeEngine fake({.kv_cache_bytes = BytesFor(256)}, tiers);
    for (int turn = 0; turn < 2; ++turn) fake.Ask(Prompt(1, 100));  // The second writes nothing.
    fake.RunFor(std::chrono::milliseconds(10));
    EXPECT_EQ(tiers.remote->blocks_renewed, follows ? 2 * 6 : 0);
  }
}

}  // namespace
}  // namespace kvkeep
