#include "tools/replay/trace.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <array>
#include <random>
#include <sstream>
#include <string>

#include "tools/replay/report.h"

namespace kvkeep {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::string_view kMooncakeText =
    R"({"timestamp": 500, "input_length": 1100, "output_length": 7, "hash_ids": [40, 41, 42]}
{"timestamp": 2000, "input_length": 600, "output_length": 9, "hash_ids": [40, 43]}
)";

// The later arrival ended first.
constexpr std::string_view kLogText =
    R"({"version":1,"received_at":12.5,"priority":1,"ttft_seconds":0.25,"block_size":16,)"
    R"("prompts":[{"prompt_tokens":32,"completion_tokens":1,"block_ids":[7,8]}]}
{"version":1,"received_at":11,"priority":0,"ttft_seconds":null,"block_size":16,"prompts":[]}
{"version":1,"received_at":10,"priority":0,"ttft_seconds":1,"block_size":16,)"
    R"("prompts":[{"prompt_tokens":33,"completion_tokens":20,"block_ids":[7,8,9]}]}
)";

Result<Trace> ReadText(std::string_view text, int32_t block_tokens = 0) {
  std::istringstream lines{std::string(text)};
  return ReadTrace(lines, "trace", block_tokens);
}

std::string LineWith(std::string_view length, std::string_view ids) {
  return fmt::format(R"({{"timestamp":0,"input_length":{},"output_length":1,"hash_ids":{}}})"
                     "\n",
                     length, ids);
}

TEST(Trace, ReadsMooncakesFormat) {
  const Trace trace = ReadText(kMooncakeText).value();
  EXPECT_EQ(trace.block_tokens, 512);
  EXPECT_EQ(trace.num_blocks, 4);
  ASSERT_EQ(trace.requests.size(), 2);
  EXPECT_EQ(trace.requests[1].arrival_seconds, 1.5);
  EXPECT_EQ(trace.requests[1].input_tokens, 600);
  EXPECT_EQ(trace.requests[1].output_tokens, 9);
  EXPECT_THAT(trace.requests[1].blocks, ElementsAre(0, 3));
}

TEST(Trace, ReadsARequestLogInOrderOfArrival) {
  const Trace trace = ReadText(kLogText).value();
  EXPECT_EQ(trace.block_tokens, 16);
  EXPECT_EQ(trace.skipped_lines, 1);
  ASSERT_EQ(trace.requests.size(), 2);
  EXPECT_THAT(trace.requests[0].blocks, ElementsAre(0, 1, 2));
  EXPECT_EQ(trace.requests[1].arrival_seconds, 2.5);
  EXPECT_EQ(trace.requests[1].priority, 1);
  EXPECT_EQ(trace.requests[1].recorded_ttft_seconds, 0.25);
  // The block that holds the last prompt token is computed again.
  EXPECT_EQ(ReplayHitRate(trace, ReplayPolicy::kLru, {10}).hit_tokens, 16);
}

TEST(Trace, KeepsHowEachReplyEndedAndTheBytesOfABlock) {
  const auto line = [](const std::string& members) {
    return R"({"version":1,"received_at":1,"block_size":16,"priority":0,"finish_reason":"stop",)" +
           members +
           R"("prompts":[{"prompt_tokens":17,"completion_tokens":1,"block_ids":[1]}]})"
           "\n";
  };
  const std::string call = line(R"("ends_in_tool_call":true,"block_bytes":8192,)");
  const Trace trace =
      ReadText(call + line(R"("ends_in_tool_call":false,"block_bytes":8192,)")).value();
  EXPECT_EQ(trace.requests[0].ending, ReplyEnding::kToolCall);
  EXPECT_EQ(trace.requests[1].ending, ReplyEnding::kUnknown);
  EXPECT_EQ(trace.block_bytes, 8192);
  EXPECT_EQ(ReadText(line("") + call).value().block_bytes, 0);
  EXPECT_EQ(ReadText(call + line(R"("block_bytes":null,)")).value().block_bytes, 0);
}

TEST(Trace, AByteOrderMarkCarriageReturnsAndBlankLinesChangeNothing) {
  std::string text = "\xEF\xBB\xBF";
  for (const char c : kMooncakeText) text += c == '\n' ? "\r\n \t\r\n" : std::string(1, c);
  EXPECT_THAT(ReadText(text).value().requests.at(1).blocks, ElementsAre(0, 3));
  EXPECT_EQ(ReadText(kMooncakeText.substr(0, kMooncakeText.size() - 1)).value().num_blocks, 4);
}

TEST(Trace, EachKindOfLineEndCountsOnce) {
  std::string line = LineWith("1", "[1]");
  line.pop_back();
  for (const std::string_view end : {"\n", "\r\n", "\r"}) {
    // One of these has its end across two reads.
    for (size_t length = 4094; length < 4098; ++length) {
      const std::string text = fmt::format("{0:>{1}}{2}{2}{0}{2}", line, length, end);
      EXPECT_EQ(ReadText(text).value().requests.size(), 2);
      EXPECT_THAT(ReadText(text + "[]").error().message, HasSubstr("line 4 is not an object"));
    }
  }
}

TEST(Trace, ALineMayBeLongUpToTheLimit) {
  const std::string line = LineWith("1", "[1]");
  for (size_t length = 4090; length < 4100; ++length) {
    const std::string padded = std::string(length - line.size(), ' ') + line;
    EXPECT_EQ(ReadText(padded + padded.substr(0, length - 1)).value().requests.size(), 2);
  }
  EXPECT_THAT(ReadText(std::string(kMaxTraceLineBytes, ' ') + line).error().message,
              HasSubstr("line 1 is longer than the limit"));
}

TEST(Trace, AnIdIsSharedOnlyAfterTheSamePrefix) {
  const Trace trace = ReadText(LineWith("1024", "[1,2]") + LineWith("1024", R"(["a",2])") +
                               LineWith("1024", "[1.0,2]"))
                          .value();
  EXPECT_THAT(trace.requests[1].blocks, ElementsAre(2, 3));
  EXPECT_THAT(trace.requests[2].blocks, ElementsAre(0, 1));
}

TEST(Trace, TheBlockSizeIsFoundFromTheLengthsOrGiven) {
  EXPECT_EQ(ReadText(LineWith("300", "[1,2,3,4,5]")).value().block_tokens, 64);
  const std::string unlike = LineWith("300", "[1,2,3,4,5]") + LineWith("3000", "[1,2,3,4,5]");
  EXPECT_THAT(ReadText(unlike).error().message, HasSubstr("--block-size"));
  EXPECT_EQ(ReadText(unlike, 100).value().block_tokens, 100);
  EXPECT_THAT(ReadText(kLogText, 32).error().message, HasSubstr("16 tokens, not 32"));
}

TEST(Trace, AFaultNamesItsLineAndCause) {
  const std::pair<std::string, std::string> cases[] = {
      {"{\"timestamp\": 1", "not valid JSON"},
      {"[]", "not an object"},
      {"{}", "no 'timestamp'"},
      {LineWith("-1", "[]"), "'input_length' that is not a number"},
      {LineWith("\"12\"", "[]"), "'input_length' that is not a number"},
      {LineWith("1.5", "[]"), "fraction"},
      {LineWith("1e999", "[]"), "too large"},
      {LineWith("1", "7"), "not an array"},
      {LineWith("1", "[null]"), "an id"},
      {LineWith("1", "[123456789012345678901234567890]"), "an id"},
      {LineWith("1", std::string(100'000, '[')), "nested deeper"},
      {std::string("{}\0{}", 5), "NUL"},
      {std::string(kLogText), "another format"},
      {R"({"version":2,"received_at":1})", "version 2"},
  };
  for (const auto& [line, cause] : cases) {
    const Result<Trace> trace = ReadText(std::string(kMooncakeText) + line);
    ASSERT_FALSE(trace) << cause;
    EXPECT_THAT(trace.error().message, testing::AllOf(HasSubstr("line 3"), HasSubstr(cause)));
  }
  EXPECT_THAT(ReadText("\n").error().message, HasSubstr("no requests"));
  EXPECT_THAT(ReadText(R"({"version":1,"received_at":1})").error().message,
              HasSubstr("no block ids"));
}

TEST(Trace, AMutatedTraceIsRefusedOrReplaysWithinBounds) {
  constexpr std::array<std::string_view, 14> kPieces = {
      "", "0", "9", "-", ",", "[", "}", "\"", "\n", "e9", ".5", "null", "2147483647", "\xFF"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int read = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string text(round % 2 == 0 ? kMooncakeText : kLogText);
    for (auto edits = 1 + random() % 3; edits > 0; --edits) {
      const size_t at = random() % text.size();
      const size_t length = random() % 3;
      text.replace(at, length, kPieces[random() % kPieces.size()]);
    }
    const Result<Trace> trace = ReadText(text);
    if (!trace) continue;
    ++read;
    const HitRates rates =
        ReplayHitRates(*trace, std::array{ReplayPolicy::kDefault, ReplayPolicy::kOptimal},
                       std::array{ByTier{2, 1, 3}});
    EXPECT_LE(rates.results[0].hit_tokens, rates.unlimited_hit_tokens) << text;
    EXPECT_LE(rates.unlimited_hit_tokens, rates.input_tokens) << text;
    EXPECT_THAT((ReplayReport{*trace, rates}.Text()), testing::Not(HasSubstr("nan"))) << text;
  }
  EXPECT_GT(read, 50);
}

}  // namespace
}  // namespace kvkeep
