#include "tools/bench/workload.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

namespace kvkeep::bench {
namespace {

constexpr Load kLoad = {.requests = 12, .working_set = 3, .concurrency = 1};

WorkloadSettings Small(WorkloadKind kind, int32_t seed = 1) {
  return {.kind = kind, .prefix_tokens = 40, .question_tokens = 8, .turns = 3, .seed = seed};
}

std::vector<Prompt> Play(const WorkloadSettings& settings, const Load& load = kLoad) {
  Workload workload(settings, load);
  std::vector<Prompt> prompts;
  for (int i = 0; i < load.requests; ++i) {
    prompts.push_back(workload.Next());
    workload.Finish(prompts.back(), "reply " + std::to_string(i));
  }
  return prompts;
}

std::string Opening(const Prompt& prompt) { return prompt.messages[0].content.substr(0, 100); }

class EachWorkload : public ::testing::TestWithParam<WorkloadKind> {};
INSTANTIATE_TEST_SUITE_P(All, EachWorkload,
                         ::testing::Values(WorkloadKind::kShared, WorkloadKind::kChat,
                                           WorkloadKind::kRag, WorkloadKind::kUnique));

TEST_P(EachWorkload, PromptsShareAnOpeningExactlyWhenTheyShareAnId) {
  const std::vector<Prompt> prompts = Play(Small(GetParam()));
  for (const Prompt& a : prompts) {
    for (const Prompt& b : prompts) {
      EXPECT_EQ(Opening(a) == Opening(b), a.prefix_id == b.prefix_id);
      EXPECT_EQ(a.messages.back() == b.messages.back(), &a == &b);
    }
  }
}

TEST_P(EachWorkload, OnlyTheSameSeedAndLoadRepeatText) {
  const std::vector<Prompt> first = Play(Small(GetParam()));
  EXPECT_TRUE(
      std::ranges::equal(first, Play(Small(GetParam())), {}, &Prompt::messages, &Prompt::messages));
  std::set<std::string> seen;
  for (const Prompt& prompt : first) seen.insert(Opening(prompt));
  for (const auto& other :
       {Play(Small(GetParam(), 2)), Play(Small(GetParam()), {12, 4, 1}),
        Play(Small(GetParam()), {12, 3, 2}), Play(Small(GetParam()), {12, 3, 1, 0.5})}) {
    for (const Prompt& prompt : other) EXPECT_FALSE(seen.contains(Opening(prompt)));
  }
}

TEST(Workload, SizesAreInWords) {
  const Prompt prompt = Play(Small(WorkloadKind::kShared), {1, 1, 1}).front();
  EXPECT_EQ(std::ranges::count(prompt.messages.at(0).content, ' '), 39);
  EXPECT_EQ(std::ranges::count(prompt.messages.at(1).content, ' '), 7);
}

TEST(Workload, EachRoundVisitsEveryDocumentInANewOrder) {
  std::vector<int32_t> ids;
  for (const Prompt& prompt : Play(Small(WorkloadKind::kRag), {40, 20, 1})) {
    ids.push_back(prompt.prefix_id);
  }
  EXPECT_EQ(std::set(ids.begin(), ids.begin() + 20).size(), 20);
  EXPECT_TRUE(std::is_permutation(ids.begin(), ids.begin() + 20, ids.begin() + 20));
  EXPECT_FALSE(std::equal(ids.begin(), ids.begin() + 20, ids.begin() + 20));
}

TEST(Workload, AChatGrowsByItsRepliesUntilANewUserTakesOver) {
  const std::vector<Prompt> prompts = Play(Small(WorkloadKind::kChat));
  std::vector<Message> expected = prompts[1].messages;
  expected.push_back({"assistant", "reply 1"});
  expected.push_back(prompts[4].messages.back());
  EXPECT_EQ(prompts[4].messages, expected);
  EXPECT_EQ(prompts[7].messages.size(), 6);
  EXPECT_EQ(prompts[10].messages.size(), 2);
  EXPECT_NE(prompts[10].prefix_id, prompts[1].prefix_id);
}

TEST(Workload, AUserWaitsForTheReplyAndForgetsAFailedTurn) {
  Workload workload(Small(WorkloadKind::kChat), {4, 1, 1});
  const Prompt first = workload.Next();
  EXPECT_FALSE(workload.is_ready());
  workload.Finish(first, std::nullopt);
  const Prompt second = workload.Next();
  ASSERT_EQ(second.messages.size(), 2);
  EXPECT_EQ(second.messages[0], first.messages[0]);
}

TEST(Workload, ArrivalsArePoisson) {
  const std::vector<double> times_ms =
      Workload({}, {.requests = 20'000, .rate = 4}).ArrivalTimesMs();
  int above_mean = 0;
  for (size_t i = 1; i < times_ms.size(); ++i) above_mean += times_ms[i] - times_ms[i - 1] > 250;
  EXPECT_TRUE(std::ranges::is_sorted(times_ms));
  EXPECT_NEAR(times_ms.back() / 20'000, 250, 8);
  EXPECT_NEAR(above_mean / 20'000.0, 0.368, 0.015);  // 1 / e
}

}  // namespace
}  // namespace kvkeep::bench
