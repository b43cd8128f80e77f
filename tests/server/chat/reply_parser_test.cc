#include "server/chat/reply_parser.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "server/chat/chat_dialect.h"
#include "server/chat/reply_spans.h"

namespace kvkeep {
namespace {

const ReplySyntax kHermesSyntax{.reasoning = ReplySyntax::Reasoning::kMayOpen,
                                .tool_format = &HermesFormat()};
const ReplySyntax kLlamaSyntax{.tool_format = &Llama3JsonFormat(), .tool_names = {"f", "g"}};

TEST(ReplyParserTest, PartsReasoningTextAndCalls) {
  EXPECT_EQ(Spans(kHermesSyntax,
                  "<think>\na\n\n<tool_call>\n</think>\n\nSo\n<tool_call>\n"
                  R"({"name": "f", "arguments": {"a": "}\"</tool_call>", "b": [{}]}})"
                  "\n</tool_call>\n<tool_call>\n{\"name\": \"g\"}\n</tool_call>\n"),
            "R[a\n\n<tool_call>]T[So]C[f]A[{\"a\": \"}\\\"</tool_call>\", \"b\": [{}]}]C[g]A[{}]");
}

TEST(ReplyParserTest, ReasoningThatThePromptOpenedNeedsNoMark) {
  const ReplySyntax opened{.reasoning = ReplySyntax::Reasoning::kOpenedByPrompt};
  EXPECT_EQ(Spans(opened, "a</think>b"), "R[a]T[b]");
  EXPECT_EQ(Spans(opened, "a\n</thi"), "R[a\n</thi]");
}

TEST(ReplyParserTest, TakesCallsAsModelsReallyWriteThem) {
  for (const char* call :
       {R"({"arguments": {"a":1}, "name": "f"})", R"({"name": "f", "arguments": "{\"a\":1}"})",
        R"({"name": "f", "parameters": {"a":1}}})", R"({"name": "f", "arguments": {"a":1})"}) {
    EXPECT_EQ(Spans(kHermesSyntax, std::string("<tool_call>") + call + "</tool_call>"),
              R"(C[f]A[{"a":1}])");
  }
  EXPECT_EQ(Spans(kLlamaSyntax, R"(<|python_tag|>{"type": "function", "name": "f", )"
                                R"("parameters": {}}; {"name": "g", "parameters": {"a": 1}})"),
            R"(C[f]A[{}]C[g]A[{"a": 1}])");
}

TEST(ReplyParserTest, MendsACallInAnyOfItsForms) {
  for (const char* call : {R"({'name': 'f', 'arguments': {'a': True,}})",
                           R"({"arguments": {"a": True}, "name": "f",})",
                           R"({"name": "f", "arguments": "{'a': True}"})"}) {
    EXPECT_EQ(Spans(kHermesSyntax, std::string("<tool_call>") + call + "</tool_call>"),
              R"(C[f]A[{"a": true}])");
    EXPECT_EQ(Spans(kLlamaSyntax, call), R"(C[f]A[{"a": true}])");
  }
}

TEST(ReplyParserTest, ACallWhoseArgumentsCannotBeKnownStaysText) {
  const std::string good = R"(<tool_call>{"name": "g"}</tool_call>)";
  for (const char* call :
       {R"({"name": "f", "arguments": {"a": 1 + 2}})", R"({"name": "f", "arguments": {"a": [1)",
        R"({"name": "f", "arguments": "a=1"})", R"({"name": "f", "a": 1})",
        R"({"name": "f", "arguments": {}, "a": 1})"}) {
    const std::string text = std::string("<tool_call>") + call + "</tool_call>";
    EXPECT_EQ(Spans(kHermesSyntax, text), "T[" + text + "]");
    EXPECT_EQ(Spans(kHermesSyntax, (good + text).append(good)),
              "C[g]A[{}]T[" + text + "]C[g]A[{}]");
    EXPECT_EQ(Spans(kLlamaSyntax, call), "T[" + std::string(call) + "]");
  }
}

TEST(ReplyParserTest, WhatIsNoCallStaysText) {
  for (const std::string text :
       {" a <tool_ b\n\n", "<thin", "<tool_call>no</tool_call>", "a\n<tool_call>\n{\"name\": \"f",
        "x <think>a</think>", R"(<tool_call>{"a": 1}</tool_call>)"}) {
    EXPECT_EQ(Spans(kHermesSyntax, text), "T[" + text + "]");
  }
  for (const std::string text :
       {R"({"name": "other", "parameters": {}})", R"({"name": "f", "age": 3})", R"( {"a": 1})",
        R"(Say {"name": "f", "parameters": {}})"}) {
    EXPECT_EQ(Spans(kLlamaSyntax, text), "T[" + text + "]");
  }
}

TEST(ReplyParserTest, NoMixOfMarksDependsOnWhereItIsSplit) {
  const std::vector<std::string> pieces = {"<think>",
                                           "</think>",
                                           "<tool_call>",
                                           "</tool_call>",
                                           "<|python_tag|>",
                                           "\n",
                                           " ",
                                           "<",
                                           "{",
                                           "}",
                                           "[",
                                           "\"",
                                           "\\",
                                           ";",
                                           "a",
                                           R"({"name": "f", "arguments": )"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 150; ++round) {
    std::string text;
    for (int i = 0; i < 8; ++i) text += pieces[random() % pieces.size()];
    Spans(round % 2 == 0 ? kHermesSyntax : kLlamaSyntax, text);
  }
}

TEST(ReplyParserTest, StopsAtArgumentsTooDeepToSendBack) {
  ReplyParser parser(kLlamaSyntax);
  parser.Append(R"({"name": "f", "parameters": {"a": )" + std::string(kMaxReplyJsonDepth - 2, '['));
  EXPECT_FALSE(parser.too_deep());
  parser.Append("[");
  EXPECT_TRUE(parser.too_deep());
}

TEST(ChatDialectTest, TheTemplateShowsTheToolFormat) {
  const auto format = [](std::string_view source) { return ChatDialect::Of(source).tool_format; };
  EXPECT_EQ(format("{{ tools }}<tool_call>"), &HermesFormat());
  EXPECT_EQ(format(R"({{ tools }}ipython {"parameters": y})"), &Llama3JsonFormat());
  EXPECT_EQ(format("{{ tools }}<tool_call><function=f>"), &Qwen3XmlFormat());
  EXPECT_EQ(format(R"({{ tools }}{"name": x, "parameters": y})"), &GenericFormat());
  EXPECT_EQ(format("{{ messages }}"), &GenericFormat());
}

TEST(ChatDialectTest, ForLlamaEachCallGetsAMessageAndThenItsResult) {
  using Json = nlohmann::ordered_json;
  const auto adapted = ChatDialect{.tool_format = &Llama3JsonFormat()}.Adapt(Json::parse(
      R"({"messages": [{"role": "assistant", "content": "x", "tool_calls": [{"id": "1"}, {"id": "2"}]},
                       {"role": "tool", "tool_call_id": "2"}, {"role": "tool", "tool_call_id": "1"}]})"));
  EXPECT_EQ(adapted.value_or(Json())["messages"], Json::parse(R"([
      {"role": "assistant", "content": "x", "tool_calls": [{"id": "1"}]},
      {"role": "tool", "tool_call_id": "1"},
      {"role": "assistant", "content": "", "tool_calls": [{"id": "2"}]},
      {"role": "tool", "tool_call_id": "2"}])"));
}

}  // namespace
}  // namespace kvkeep
