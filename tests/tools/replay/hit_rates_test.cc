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
    return ReplayHitTokens(trace_, policy, capacity);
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
