// The policies, on generated traffic of several kinds.
#include "tools/replay/hit_rates.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace kvkeep {
namespace {

class Traffic {
 public:
  using Prompt = std::vector<TraceBlock>;

  size_t Below(size_t bound) { return random_() % bound; }

  Prompt Extend(Prompt prompt, size_t blocks) {
    while (blocks-- > 0) prompt.push_back(static_cast<TraceBlock>(trace_.num_blocks++));
    return prompt;
  }

  void Send(const Prompt& prompt) {
    trace_.requests.push_back(
        {.input_tokens = static_cast<int32_t>(prompt.size()), .blocks = prompt});
  }

  // Agents take turns on long contexts that share a system prompt, and now and then start afresh.
  void Loop(int requests) {
    const Prompt system = Extend({}, 4);
    std::vector<Prompt> agents(20);
    for (int request = 0; request < requests; ++request) {
      Prompt& context = agents[request % agents.size()];
      context = context.empty() || Below(25) == 0 ? Extend(system, 20) : Extend(context, Below(2));
      Send(context);
    }
  }

  // The more recent a prompt, the likelier it is to come again. Nothing beats LRU here.
  void Recent(int requests) {
    std::vector<Prompt> prompts;  // The latest first.
    for (int request = 0; request < requests; ++request) {
      size_t depth = 0;
      while (Below(15) != 0) ++depth;
      if (depth >= prompts.size() || Below(4) == 0) {
        depth = prompts.size();
        prompts.push_back(Extend({}, 20));
      }
      const auto chosen = prompts.begin() + static_cast<ptrdiff_t>(depth);
      std::rotate(prompts.begin(), chosen, chosen + 1);
      Send(prompts.front());
    }
  }

  int64_t HitTokens(ReplayPolicy policy, int64_t capacity) const {
    return Replayed(policy, {capacity}).hit_tokens;
  }

  HitRate Replayed(ReplayPolicy policy, ByTier capacity) const {
    return ReplayHitRate(trace_, policy, capacity);
  }

  // 0 is LRU, and 1 is optimal.
  double GapClosed(int64_t capacity) const {
    const int64_t lru = HitTokens(ReplayPolicy::kLru, capacity);
    return static_cast<double>(HitTokens(ReplayPolicy::kDefault, capacity) - lru) /
           static_cast<double>(HitTokens(ReplayPolicy::kOptimal, capacity) - lru);
  }

 private:
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
  Trace trace_{.block_tokens = 1};
};

TEST(HitRates, LruAndOptimalKeepHeadsAndDifferOnACycle) {
  Traffic traffic;
  const std::vector prompts = {traffic.Extend({}, 2), traffic.Extend({}, 2), traffic.Extend({}, 2)};
  for (int request = 0; request < 6; ++request) traffic.Send(prompts[request % 3]);
  EXPECT_EQ(traffic.HitTokens(ReplayPolicy::kLru, 4), 0);
  EXPECT_EQ(traffic.HitTokens(ReplayPolicy::kLru, 5), 3);
  EXPECT_EQ(traffic.HitTokens(ReplayPolicy::kOptimal, 3), 3);
  EXPECT_EQ(traffic.HitTokens(ReplayPolicy::kOptimal, 4), 4);
  EXPECT_EQ(traffic.HitTokens(ReplayPolicy::kDefault, 6), 6);
}

TEST(HitRates, RamAddsToThePoolAndADiskHoldsThePoolsBlocksToo) {
  Traffic traffic;
  traffic.Recent(300);
  const auto lru = [&](ByTier capacity) { return traffic.Replayed(ReplayPolicy::kLru, capacity); };
  const HitRate with_ram = lru({50, 150, 0});
  EXPECT_EQ(with_ram.tier_hit_tokens.pool, lru({50}).hit_tokens);
  EXPECT_EQ(with_ram.hit_tokens, lru({200}).hit_tokens);
  EXPECT_EQ(with_ram.written_blocks, 0);

  const HitRate with_disk = lru({50, 150, 400});
  EXPECT_EQ(with_disk.tier_hit_tokens.ram, with_ram.tier_hit_tokens.ram);
  EXPECT_EQ(with_disk.hit_tokens, lru({400}).hit_tokens);
  EXPECT_GT(with_disk.tier_hit_tokens.disk, 0);
  EXPECT_EQ(with_disk.written_blocks, int64_t{300} * 20 - with_disk.hit_tokens);
  EXPECT_EQ(traffic.Replayed(ReplayPolicy::kOptimal, {50, 150, 400}).hit_tokens,
            traffic.HitTokens(ReplayPolicy::kOptimal, 600));
}

TEST(HitRates, ADeepTokenSavesMoreComputeThanTheFirst) {
  const TraceRequest first{.input_tokens = 32768, .blocks = {0}};
  const TraceRequest second{.input_tokens = 65536, .blocks = {0, 1}};
  const Trace trace{.block_tokens = 32768, .num_blocks = 2, .requests = {first, second, second}};
  // The two blocks cost 1.5 and 2.5 times what their tokens would at the start.
  EXPECT_DOUBLE_EQ(ReplayHitRate(trace, ReplayPolicy::kLru, {1}).compute_saved, 3 / 9.5);
  EXPECT_DOUBLE_EQ(ReplayHitRate(trace, ReplayPolicy::kLru, {2}).compute_saved, 5.5 / 9.5);
}

TEST(LearnedPolicy, WritesAllToADiskWithRoomAndUnderHalfOfLrusBlocksToAFullOne) {
  Traffic traffic;
  traffic.Loop(1000);
  const HitRate lru = traffic.Replayed(ReplayPolicy::kLru, {15, 60, 240});
  const HitRate learned = traffic.Replayed(ReplayPolicy::kDefault, {15, 60, 240});
  EXPECT_LT(2 * learned.written_blocks, lru.written_blocks);
  EXPECT_GT(learned.hit_tokens, 2 * lru.hit_tokens);
  EXPECT_EQ(traffic.Replayed(ReplayPolicy::kDefault, {15, 60, 1 << 20}).written_blocks,
            traffic.Replayed(ReplayPolicy::kLru, {15, 60, 1 << 20}).written_blocks);
}

TEST(LearnedPolicy, KeepsPartOfALoopThatDoesNotFit) {
  Traffic traffic;
  traffic.Loop(1500);
  EXPECT_GT(traffic.GapClosed(300), 0.85);
}

TEST(LearnedPolicy, KeepsChatsThroughAFloodOfPromptsThatComeOnce) {
  Traffic traffic;
  std::vector<Traffic::Prompt> chats(30);
  for (int request = 0; request < 1500; ++request) {
    Traffic::Prompt& chat = chats[traffic.Below(chats.size())];
    chat = traffic.Extend(traffic.Below(8) == 0 ? Traffic::Prompt() : chat, 2);
    traffic.Send(chat);
    traffic.Send(traffic.Extend({}, 30));
  }
  EXPECT_GT(traffic.GapClosed(500), 0.75);
}

TEST(LearnedPolicy, IsCloseToLruWhereThatIsBest) {
  Traffic traffic;
  traffic.Recent(2000);
  EXPECT_GT(traffic.GapClosed(400), -0.05);
}

TEST(LearnedPolicy, FollowsTrafficThatChanges) {
  Traffic traffic;
  traffic.Recent(1500);
  traffic.Loop(1500);
  EXPECT_GT(traffic.GapClosed(300), 0.55);
}

TEST(LearnedPolicy, SeesALoopThatIsLongerThanItsMemoryOfEveryKey) {
  Traffic traffic;
  std::vector<Traffic::Prompt> agents(15);
  for (Traffic::Prompt& context : agents) context = traffic.Extend({}, 10'000);
  for (size_t turn = 0; turn < 7 * agents.size(); ++turn)
    traffic.Send(agents[turn % agents.size()]);
  EXPECT_GT(traffic.HitTokens(ReplayPolicy::kDefault, 5000), 4000);  // LRU has none.
}

TEST(LearnedPolicy, GoesOnWhenItHasForgottenOldKeys) {
  Traffic traffic;
  for (int request = 0; request < 150; ++request) traffic.Send(traffic.Extend({}, 1000));
  traffic.Loop(1000);
  EXPECT_GT(traffic.GapClosed(300), 0.7);
}

}  // namespace
}  // namespace kvkeep
