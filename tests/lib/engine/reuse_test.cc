// What is shared between requests, and what never is.
#include <gtest/gtest.h>

#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

TEST(Reuse, APromptSurvivesAnUnrelatedOne) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048)});
  EXPECT_EQ(fake.Ask(Prompt(1, 1024)).cached_tokens, 0);
  EXPECT_EQ(fake.Ask(Prompt(2, 50)).cached_tokens, 0);
  EXPECT_EQ(fake.Ask(Join(Prompt(1, 1024), Prompt(3, 20))).cached_tokens, 1024);
  EXPECT_EQ(fake.stats().prefix_cache_queries, 1024 + 50 + 1044);
  EXPECT_EQ(fake.stats().prefix_cache_hits, 1024);
}

TEST(Reuse, GeneratedTokensAreSharedToo) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048)});
  const std::vector<Token> prompt = Prompt(1, 20);
  fake.Ask(prompt, 100);
  const std::vector<Token> history = Join(prompt, fake.executor().Expected(prompt, 100));
  EXPECT_EQ(fake.Ask(Join(history, Prompt(2, 10))).cached_tokens, 112);
}

TEST(Reuse, NothingIsSharedWithCachingOff) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048), .enable_prefix_caching = false});
  fake.Ask(Prompt(1, 100));
  EXPECT_EQ(fake.stats().cached_bytes, 0);
  EXPECT_EQ(fake.Ask(Prompt(1, 100)).cached_tokens, 0);
}

TEST(Reuse, TenantsAndSaltsShareNothing) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048)});
  const auto cached = [&](const char* tenant, const char* salt) {
    return fake
        .Ask({.prompt = Prompt(1, 100), .max_tokens = 1, .tenant = tenant, .cache_salt = salt})
        .cached_tokens;
  };
  EXPECT_EQ(cached("a", "bc"), 0);
  EXPECT_EQ(cached("b", "bc"), 0);
  EXPECT_EQ(cached("ab", "c"), 0);
  EXPECT_EQ(cached("a", ""), 0);
  EXPECT_EQ(cached("a", "bc"), 96);
}

TEST(Reuse, AColdPrefixIsComputedOnceForACrowd) {
  for (const int32_t pool_tokens : {4096, 65536}) {
    FakeEngine fake({.kv_cache_bytes = BytesFor(pool_tokens)});
    const auto prompt = [](int user) { return Join(Prompt(0, 2048), Prompt(user + 1, 48 - user)); };
    std::vector<std::shared_ptr<Reply>> replies;
    int32_t own_tokens = 0;
    for (int user = 0; user < 16; ++user) {
      replies.push_back(fake.Submit(prompt(user), 32));
      own_tokens += 48 - user + 31;
    }
    while (replies.back()->tokens.empty() || replies[1]->tokens.empty()) fake.Step();
    EXPECT_EQ(fake.stats().requests_running, 16);
    fake.RunAll();

    EXPECT_EQ(fake.stats().computed_tokens, 2048 + own_tokens);
    for (int user = 0; user < 16; ++user) {
      EXPECT_EQ(replies[user]->tokens, fake.executor().Expected(prompt(user), 32));
      EXPECT_EQ(replies[user]->outcome->cached_tokens, user == 0 ? 0 : 2048);
    }
  }
}

TEST(Reuse, AFollowerTakesOverFromALeaderThatLeaves) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(4096), .max_num_batched_tokens = 256});
  const auto leader = fake.Submit(Prompt(1, 1000), 4);
  const auto follower = fake.Submit(Prompt(1, 1000), 4);
  fake.Step();
  fake.Step();
  fake.engine().Cancel(leader->id);
  fake.RunAll();
  EXPECT_EQ(follower->tokens, fake.executor().Expected(Prompt(1, 1000), 4));
  EXPECT_EQ(follower->outcome->cached_tokens, 512);
}

TEST(Reuse, ACancelledPrefillStaysCached) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048), .max_num_batched_tokens = 256});
  const auto first = fake.Submit(Prompt(1, 1024), 4);
  fake.Step();
  fake.Step();
  fake.engine().Cancel(first->id);
  EXPECT_EQ(fake.Ask(Prompt(1, 1024)).cached_tokens, 512);
}

TEST(Reuse, CountsTheBytesThatNoTokenFills) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048)});
  fake.Submit(Prompt(1, 36), 4);
  fake.Step();
  EXPECT_EQ(fake.stats().held_bytes, BytesFor(48));
  EXPECT_EQ(fake.stats().unfilled_bytes, BytesFor(16) * 11 / 16);
}

}  // namespace
}  // namespace kvkeep
