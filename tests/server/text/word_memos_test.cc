#include "server/text/word_memos.h"

#include <gtest/gtest.h>

#include <chrono>
#include <string>
#include <vector>

namespace kvkeep {
namespace {

TEST(WordMemos, AreSharedOnlyWithinAScopeAndUntilAnErasureOrTheTtl) {
  WordMemos memos(std::chrono::seconds(10));
  const auto first = memos.Get({"a", "bc"}, Instant());
  for (const WordMemos::Scope& other : {WordMemos::Scope{"ab", "c"}, {"a", ""}, {"a", "bc", 1}}) {
    EXPECT_NE(memos.Get(other, Instant()), first);
  }
  memos.Erase("ab");
  EXPECT_EQ(memos.Get({"a", "bc"}, Instant()), first);
  memos.Erase("a");
  const auto second = memos.Get({"a", "bc"}, Instant());
  EXPECT_NE(second, first);
  EXPECT_NE(memos.Get({"a", "bc"}, Instant() + std::chrono::seconds(11)), second);
}

TEST(WordMemos, ASweepFreesThoseThatAreErasedOrExpired) {
  WordMemos memos(std::chrono::seconds(10));
  const std::weak_ptr<WordMemo> erased = memos.Get({"a"}, Instant());
  const std::weak_ptr<WordMemo> kept = memos.Get({"b"}, Instant());
  const auto epoch_of = [](std::string_view tenant) { return tenant == "a" ? 1U : 0U; };
  memos.Sweep(Instant(), epoch_of);
  EXPECT_TRUE(erased.expired());
  EXPECT_FALSE(kept.expired());
  memos.Sweep(Instant() + std::chrono::seconds(11), epoch_of);
  EXPECT_TRUE(kept.expired());
}

TEST(WordMemos, TheLeastRecentlyUsedGoWhenMemoryIsFull) {
  WordMemos memos({});
  const auto old = memos.Get({"old"}, Instant());
  const auto busy = memos.Get({"busy"}, Instant());
  const std::string word(2 << 20, 'w');
  for (int salt = 0; salt < 16; ++salt) {
    memos.Get({"flood", std::to_string(salt)}, Instant())->Add(word, std::vector<Token>{1});
    EXPECT_EQ(memos.Get({"busy"}, Instant()), busy);
  }
  EXPECT_NE(memos.Get({"old"}, Instant()), old);
}

}  // namespace
}  // namespace kvkeep
