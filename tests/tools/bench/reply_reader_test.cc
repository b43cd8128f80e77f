#include "tools/bench/reply_reader.h"

#include <gmock/gmock.h>

namespace kvkeep::bench {
namespace {

using ::testing::ElementsAre;

constexpr const char* kRole = R"({"choices":[{"delta":{"role":"assistant","content":""}}]})";
constexpr const char* kToken = R"({"choices":[{"delta":{"content":"hi"},"finish_reason":null}]})";
constexpr const char* kFinish = R"({"choices":[{"delta":{},"finish_reason":"length"}]})";

// The nth chunk arrives at 10 n ms, from 1.
Reply Read(const std::vector<std::string>& chunks, HttpEnd end = HttpEnd::kComplete) {
  ReplyReader reader;
  double now_ms = 0;
  for (const std::string& chunk : chunks) reader.Feed(200, "data: " + chunk + "\n\n", now_ms += 10);
  return std::move(reader).Finish({end, 200});
}

Reply ReadBody(int status, std::string_view body) {
  ReplyReader reader;
  reader.Feed(status, body, 0);
  return std::move(reader).Finish({HttpEnd::kComplete, status});
}

std::string Cause(const Reply& reply) { return reply.failure ? reply.failure->cause : "none"; }

TEST(ReplyReader, OnlyChunksWithTextAreTokens) {
  const Reply reply = Read({kRole, R"({"choices":[{"delta":{"content":null,"tool_calls":[]}}]})",
                            kToken, kRole, kToken, kFinish, "[DONE]"});
  EXPECT_EQ(Cause(reply), "none");
  EXPECT_EQ(reply.first_token_ms, 30);
  EXPECT_THAT(reply.gaps_ms, ElementsAre(20));
  EXPECT_EQ(reply.text, "hihi");
}

TEST(ReplyReader, ReasoningIsATokenButNoPartOfTheReply) {
  for (const std::string field : {"reasoning_content", "reasoning"}) {
    const Reply reply =
        Read({kRole, R"({"choices":[{"delta":{")" + field + R"(":"hm"}}]})", kToken, kFinish});
    EXPECT_EQ(reply.first_token_ms, 20);
    EXPECT_EQ(reply.text, "hi");
  }
}

TEST(ReplyReader, ReadsPlainCompletions) {
  const Reply reply =
      Read({R"({"choices":[{"text":"a"}]})", R"({"choices":[{"text":"b"}]})", "[DONE]"});
  EXPECT_EQ(Cause(reply), "none");
  EXPECT_EQ(reply.text, "ab");
}

TEST(ReplyReader, CountsThatAreMissingOrNonsenseStayAbsent) {
  const auto usage = [](const std::string& fields) {
    return Read({kToken, kFinish, R"({"choices":[],"usage":{)" + fields + "}}", "[DONE]"}).usage;
  };
  const Usage full = usage(
      R"("prompt_tokens":9,"completion_tokens":1,"prompt_tokens_details":{"cached_tokens":0})");
  EXPECT_EQ(full.prompt_tokens, 9);
  EXPECT_EQ(full.output_tokens, 1);
  EXPECT_EQ(full.cached_tokens, 0);
  const Usage odd =
      usage(R"("prompt_tokens":"9","completion_tokens":-1,"prompt_tokens_details":null)");
  EXPECT_FALSE(odd.prompt_tokens || odd.output_tokens || odd.cached_tokens);
}

TEST(ReplyReader, AReplyWithNoTextNeedsTheServersWordThatItHasTokens) {
  const Reply reply = Read({kRole, kFinish, R"({"usage":{"completion_tokens":1}})", "[DONE]"});
  EXPECT_EQ(Cause(reply), "none");
  EXPECT_EQ(reply.first_token_ms, 20);
  EXPECT_EQ(Cause(Read({kRole, kFinish, "[DONE]"})), "empty_reply");
}

TEST(ReplyReader, AnErrorFailsTheStreamEvenIfDoneFollows) {
  for (const char* error : {R"({"error":{"message":"no room"}})", R"({"error":"no room"})",
                            R"({"object":"error","message":"no room"})"}) {
    const Reply reply = Read({kToken, error, "[DONE]"});
    ASSERT_EQ(Cause(reply), "stream_error");
    EXPECT_EQ(reply.failure->message, "no room");
  }
  EXPECT_EQ(Cause(ReadBody(200, "error: {}\n\ndata: [DONE]\n\n")), "stream_error");
  EXPECT_EQ(Cause(ReadBody(200, "event: error\ndata: no\n\n")), "stream_error");
  EXPECT_EQ(Cause(Read({kToken, R"({"choices":[{"finish_reason":"abort"}]})"})), "stream_error");
}

TEST(ReplyReader, TellsOtherFailuresApart) {
  EXPECT_EQ(Cause(Read({kToken})), "broken_stream");
  EXPECT_EQ(Cause(Read({kToken, kFinish}, HttpEnd::kBroken)), "broken_stream");
  EXPECT_EQ(Cause(Read({kToken}, HttpEnd::kTimeout)), "timeout");
  EXPECT_EQ(Cause(Read({kToken, "{", kFinish})), "malformed_reply");
  EXPECT_EQ(Cause(Read({std::string(100'000, '[') + std::string(100'000, ']')})),
            "malformed_reply");
  EXPECT_EQ(Cause(ReadBody(200, R"({"choices":[]})")), "malformed_reply");
  const Reply refused = ReadBody(502, "Bad gateway");
  ASSERT_EQ(Cause(refused), "http_502");
  EXPECT_EQ(refused.failure->message, "Bad gateway");
}

}  // namespace
}  // namespace kvkeep::bench
