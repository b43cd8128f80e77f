#include "server/text/stop_strings.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "server/text/utf8.h"

namespace kvkeep {
namespace {

TEST(Utf8Test, ReplacesEachIllFormedSequenceOnce) {
  EXPECT_EQ(ToValidUtf8("aé€😀"), "aé€😀");
  EXPECT_EQ(ToValidUtf8("\xE2\x82z"), "\uFFFDz");                // Cut short.
  EXPECT_EQ(ToValidUtf8("\xC0\xAF"), "\uFFFD\uFFFD");            // Overlong.
  EXPECT_EQ(ToValidUtf8("\xED\xA0\x80"), "\uFFFD\uFFFD\uFFFD");  // A surrogate.
}

TEST(Utf8DecoderTest, HoldsACharacterUntilItIsWhole) {
  Utf8Decoder text;
  EXPECT_EQ(text.Append("a\xE2"), "a");
  EXPECT_EQ(text.Append("\x82"), "");
  EXPECT_EQ(text.Append("\xAC\xF0\x9F"), "€");
  EXPECT_EQ(text.characters(), 2);
  EXPECT_EQ(text.Flush(), "\uFFFD");
}

TEST(StopMatcherTest, HoldsOnlyWhatMayBeginAStopString) {
  StopMatcher text(StopStrings({"aab"}));
  EXPECT_EQ(text.Append("xa"), "x");
  EXPECT_EQ(text.Append("y"), "ay");
  EXPECT_EQ(text.Append("aaa"), "a");
  EXPECT_EQ(text.stop_string(), "");
  EXPECT_EQ(text.Append("b and more"), "");
  EXPECT_EQ(text.stop_string(), "aab");
  EXPECT_EQ(text.Flush(), "");
}

TEST(StopMatcherTest, SeesAHiddenTokenButNotItsInside) {
  const auto shown = [](const std::string& stop) {
    StopMatcher matcher(StopStrings({stop}));
    std::string text = matcher.Append("ab\n");
    text += matcher.AppendHidden("<|turn|>");
    text += matcher.Append("user");
    return text + matcher.Flush();
  };
  for (const char* stop : {"<|turn|>", "<|turn|>user", "<|"}) EXPECT_EQ(shown(stop), "ab\n");
  for (const char* stop : {"\n<|turn|>", "\nuser"}) EXPECT_EQ(shown(stop), "ab");
  for (const char* stop : {"turn", ">u", "<|turn|>x"}) EXPECT_EQ(shown(stop), "ab\nuser");
}

// The text before the stop string that ends first; of those that end together, the longest.
std::string CutAtStop(const std::string& text, const std::vector<std::string>& stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    size_t longest = 0;
    for (const std::string& stop : stops) {
      if (text.substr(0, end).ends_with(stop)) longest = std::max(longest, stop.size());
    }
    if (longest > 0) return text.substr(0, end - longest);
  }
  return text;
}

TEST(Utf8DecoderTest, AnySplitOfAnyBytesGivesTheTextOfTheWhole) {
  constexpr std::array kPieces = {"a",  "a",    "b",    "é",        "€",
                                  "😀", "\xE2", "\x82", "\xF0\x9F", "\xFF"};
  constexpr size_t kValidPieces = 6;
  int stopped = 0;
  for (uint32_t seed = 0; seed < 3000; ++seed) {
    std::mt19937 random(seed);
    const auto draw = [&](size_t length, size_t choices) {
      std::string bytes;
      while (length-- > 0) bytes += kPieces[random() % choices];
      return bytes;
    };
    std::vector<std::string> stops(random() % 4);
    for (std::string& stop : stops) stop = draw(1 + random() % 4, kValidPieces);
    const std::string bytes = draw(30, kPieces.size());

    Utf8Decoder text;
    StopMatcher matcher{StopStrings(stops)};
    std::string shown;
    for (size_t at = 0, size = 0; at < bytes.size(); at += size) {
      size = random() % 5;
      const std::string part = matcher.Append(text.Append(bytes.substr(at, size)));
      ASSERT_EQ(ToValidUtf8(part), part) << "seed " << seed;
      shown += part;
    }
    shown += matcher.Append(text.Flush());
    ASSERT_EQ(shown + matcher.Flush(), CutAtStop(ToValidUtf8(bytes), stops)) << "seed " << seed;
    stopped += matcher.stop_string().empty() ? 0 : 1;
  }
  EXPECT_GT(stopped, 500);
  EXPECT_LT(stopped, 2500);
}

}  // namespace
}  // namespace kvkeep
