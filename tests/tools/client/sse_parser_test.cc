#include "tools/client/sse_parser.h"

#include <gtest/gtest.h>

namespace kvkeep {
namespace {

using Events = std::vector<SseEvent>;

Events Parse(std::initializer_list<std::string_view> pieces) {
  SseParser parser;
  Events all;
  for (const std::string_view piece : pieces) {
    const Events events = parser.Feed(piece).value();
    all.insert(all.end(), events.begin(), events.end());
  }
  return all;
}

TEST(SseParser, GivesTheSameEventsWhereverTheStreamIsSplit) {
  constexpr std::string_view kStream =
      "\xEF\xBB\xBF"
      "data: one\n\n"
      ": a comment\r\n\r\n"
      "event: note\r\nid: 7\r\ndata:two\r\n: inside\r\ndata:  lines: here\r\n\r\n"
      "data: three\r\r"
      "data\n\n";
  const Events expected = {{"", "one"}, {"note", "two\n lines: here"}, {"", "three"}, {"", ""}};
  for (size_t i = 0; i <= kStream.size(); ++i) {
    for (size_t j = i; j <= kStream.size(); ++j) {
      ASSERT_EQ(Parse({kStream.substr(0, i), kStream.substr(i, j - i), kStream.substr(j)}),
                expected)
          << i << ", " << j;
    }
  }
}

TEST(SseParser, HoldsAnEventBackUntilItsBlankLine) {
  EXPECT_EQ(Parse({"data: x\r\n"}), Events());
  EXPECT_EQ(Parse({"data: x\r\n", "\r\n"}), (Events{{"", "x"}}));
}

TEST(SseParser, ATypeWithNoDataDoesNotPassToTheNextEvent) {
  EXPECT_EQ(Parse({"event: error\n\ndata: x\n\n"}), (Events{{"", "x"}}));
}

TEST(SseParser, LimitsEachEventButNotTheStream) {
  const std::string line = "data: " + std::string(SseParser::kMaxEventBytes * 2 / 3, 'x') + "\n";
  EXPECT_EQ(Parse({line, "\n", line, "\n"}).size(), 2);
  EXPECT_FALSE(SseParser().Feed(line + line));
}

}  // namespace
}  // namespace kvkeep
