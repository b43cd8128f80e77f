#include <gmock/gmock.h>

#include <cmath>

#include "tools/report/page.h"
#include "tools/report/text.h"

namespace kvkeep::report {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

std::vector<double> Ticks(Spacing spacing, const std::vector<double>& values) {
  return Scale(spacing, values).ticks();
}

TEST(Scale, RunsBetweenRoundNumbers) {
  EXPECT_THAT(Ticks(Spacing::kLinear, {30, 73}), ElementsAre(0, 20, 40, 60, 80));
  EXPECT_THAT(Ticks(Spacing::kLog, {23, 410}), ElementsAre(20, 50, 100, 200, 500));
  EXPECT_THAT(Ticks(Spacing::kLog, {3, 4000}), ElementsAre(1, 10, 100, 1000, 10'000));
  EXPECT_THAT(Ticks(Spacing::kDoubling, {3, 16}), ElementsAre(2, 4, 8, 16));
}

TEST(Scale, CopesWithAnyValues) {
  for (const Spacing spacing : {Spacing::kLinear, Spacing::kLog, Spacing::kDoubling}) {
    for (const auto& values : std::vector<std::vector<double>>{
             {}, {0}, {1000}, {-1, NAN, INFINITY, 5}, {1e-300, 1e-9, 1e18, 1e300}}) {
      const Scale scale(spacing, values);
      EXPECT_GE(scale.ticks().size(), 2);
      EXPECT_LE(scale.ticks().size(), 12);
      for (const double value : values) {
        EXPECT_TRUE(!scale.CanShow(value) || std::abs(scale.Fraction(value) - 0.5) < 0.501);
      }
    }
  }
}

TEST(Text, NumbersKeepThreeDigitsOrMore) {
  EXPECT_EQ(FormatNumber(0.12345), "0.123");
  EXPECT_EQ(FormatNumber(99.99), "100");
  EXPECT_EQ(FormatNumber(12345.6), "12,346");
}

TEST(Table, ColumnsLineUpAndControlCharactersAreDropped) {
  EXPECT_EQ(RenderText({.header = {"name", "n"}, .rows = {{"a\x1B[2J", "100"}}}),
            "name     n\na [2J  100\n");
}

TEST(Chart, WithNothingToDrawIsLeftOut) {
  EXPECT_EQ(RenderHtml(LineChart{.series = {{.name = "empty"}}}), "");
  EXPECT_THAT(RenderHtml(LineChart{.series = {{.points = {{1, 1}}}}}), HasSubstr("<circle"));
}

TEST(Chart, LargeNumbersAreShortenedToFitItsMargins) {
  const std::string line = RenderHtml(LineChart{.series = {{.points = {{5e9, 2'345'678}}}}});
  for (const char* text : {">500,000<", ">1M<", ">2.5M<", ">5G<", "; 2,345,678</title>"}) {
    EXPECT_THAT(line, HasSubstr(text));
  }
  EXPECT_THAT(RenderHtml(BarChart{"", {"a"}, {{"b", 0, {999'999.9}}}}), HasSubstr(">1M<"));
}

TEST(Page, EveryStringStaysText) {
  const std::string text = "<b a='\">&";
  Page page(text);
  page.AddHeading(text);
  page.AddParagraph(text);
  page.AddTable({{text}, {{text}}, true, text});
  page.AddCharts(
      std::vector<LineChart>{{text, {text}, {text}, {{text, 0, {{1, 1}}}}, {{text, 0, 1}}}});
  page.AddCharts(std::vector<BarChart>{{text, {text}, {{text, 0, {1}}}}});
  EXPECT_THAT(page.Render(), Not(HasSubstr("<b ")));
  EXPECT_THAT(page.Render(), HasSubstr("&#60;b a=&#39;&#34;&#62;&#38;"));
}

}  // namespace
}  // namespace kvkeep::report
