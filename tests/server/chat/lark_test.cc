#include "server/grammar/lark.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "server/grammar/regex.h"

namespace kvkeep {
namespace {

// `text` is ASCII.
bool FollowsLark(std::string_view grammar, std::string_view text) {
  WorkBudget budget(10'000'000);
  const std::string pattern = fmt::format("^{}$", PatternOfLark(grammar).value());
  const Automaton automaton = TextMatching(pattern, budget).value().value();
  int32_t state = 0;
  for (const char32_t character : text) {
    const auto& edges = automaton.states[state].edges;
    const auto edge = std::ranges::find_if(edges, [&](const Automaton::Edge& each) {
      return each.characters.first <= character && character <= each.characters.last;
    });
    if (edge == edges.end()) return false;
    state = edge->target;
  }
  return automaton.states[state].accepts;
}

TEST(LarkTest, RulesAreWrittenOut) {
  const std::string edits =
      "// Edits of files.\r\n"
      "?start: \"*** Edit\" LF edit+ \"(end)\" [LF]\r\n"
      "edit.2: \"rm \"i PATH LF -> remove\r\n"
      "\r\n"
      "    | (\"+\" | \"-\") /(.*)/ LF  # A line.\r\n"
      "PATH: (\"a\"..\"c\" | /\\//)~2..3 \"\\\"\"?\r\n"
      "%import common.LF\r\n";
  EXPECT_TRUE(FollowsLark(edits, "*** Edit\nRm a/b\"\n+x | y\n-\n(end)"));
  EXPECT_TRUE(FollowsLark(edits, "*** Edit\nrm ab\n(end)\n"));
  for (const char* wrong : {"*** Edit\n(end)", "*** Edit\nrm a\n(end)", "*** Edit\nrm ad\n(end)",
                            "*** edit\n+\n(end)", "*** Edit\n+\nend", "*** Edit\n+\n(end)\n\n"}) {
    EXPECT_FALSE(FollowsLark(edits, wrong)) << wrong;
  }
}

TEST(LarkTest, WhatIsIgnoredStandsBetweenTerminalsOnly) {
  const std::string sums = R"(
      start: N (SIGN N){1,2}
      SIGN: "+" "+"?
      %import common.INT -> N
      %import common (WS, CNAME)
      %ignore WS)";
  EXPECT_TRUE(FollowsLark(sums, " 12 ++\n3+4 "));
  for (const char* wrong : {"1 2+3", "1 + + 2", "1", "1+2+3+4"}) {
    EXPECT_FALSE(FollowsLark(sums, wrong)) << wrong;
  }
}

TEST(LarkTest, AStringHasOnlyLarksEscapes) {
  const std::string path = R"(start: "C:\data\.\\w\"\t\x2e\u0041\U0000002a"i)";
  EXPECT_TRUE(FollowsLark(path, "c:\\Data\\.\\w\"\t.a*"));
  EXPECT_FALSE(FollowsLark(path, "c:\\Data\\.\\w\"\txa*"));
  EXPECT_TRUE(FollowsLark(R"(start: "C:\data")", "C:\\data"));
  EXPECT_FALSE(FollowsLark(R"(start: "C:\data")", "C:7ata"));
}

TEST(LarkTest, ACountMayLackItsLeast) {
  for (const char* grammar : {R"(start: "a"{,3})", "start: /a{,3}/", R"(start: "a"~0..3)"}) {
    for (const char* right : {"", "aaa"}) EXPECT_TRUE(FollowsLark(grammar, right)) << grammar;
    for (const char* wrong : {"aaaa", "a{,3}"})
      EXPECT_FALSE(FollowsLark(grammar, wrong)) << grammar;
  }
}

TEST(LarkTest, ARefusalNamesItsCause) {
  std::string doubling = "start: r0\nr40: \"x\"\n";
  for (int rule = 0; rule < 40; ++rule)
    doubling += fmt::format("r{0}: r{1} r{1}\n", rule, rule + 1);
  const std::map<std::string, std::string> causes = {
      {"start: \"(\" start \")\" | \"x\"", "the recursive rule 'start'"},
      {"begin: \"x\"", "no rule 'start'"},
      {"start: \"x", "no end"},
      {"start: (\"x\"", "not closed"},
      {"start: \"x\")", "')' out of place"},
      {"start: /x/i", "flags"},
      {"start: /a)|(?:b/", "')' with no '('"},
      {R"(start: /\ud801/)", "surrogate"},
      {R"(start: "\ud801")", "hexadecimal"},
      {R"(start: "\x4" "1")", "hexadecimal"},
      {R"(start: "ab".."c")", "one character each"},
      {R"(start: "a"..)", "one character each"},
      {R"(start: "a"~x)", "bad count"},
      {R"(start: "a"~1..)", "bad count"},
      {R"(start: "a"{x})", "bad count"},
      {R"(start: "a"{})", "bad count"},
      {"start: X\n%import common.X", "imports X"},
      {"%llguidance {}", "no rule, no %ignore"},
      {"start: " + std::string(100, '('), "deeper than 64"},
      {doubling, "limit of 4096 bytes"},
      {std::string(70'000, ' '), "limit of 64 KiB"}};
  for (const auto& [grammar, cause] : causes) {
    const Result<std::string> pattern = PatternOfLark(grammar);
    ASSERT_FALSE(pattern) << cause;
    EXPECT_THAT(pattern.error().message, testing::HasSubstr(cause));
  }
}

}  // namespace
}  // namespace kvkeep
