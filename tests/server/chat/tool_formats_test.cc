// Each format's parser, grammars and prompts, against one another. Grammars are judged by
// libllama's sampler, on a vocabulary whose first tokens are the bytes.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "lib/base/files.h"
#include "server/chat/chat_renderer.h"
#include "server/chat/reply_constraint.h"
#include "server/chat/reply_spans.h"
#include "server/chat/tool_formats/tool_parameters.h"
#include "server/llama/model.h"
#include "server/text/spaced_json.h"

namespace kvkeep {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

// `id` is a string that looks like a number, and `size` refers to a definition.
const Json kEditSchema = Json::parse(R"({
  "type": "object", "required": ["id", "text"],
  "properties": {
    "id": {"type": "string"}, "mode": {"enum": ["fast", "safe"]}, "text": {"type": "string"},
    "size": {"$ref": "#/$defs/size"}, "all": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "tags": {"type": "array", "items": {"type": "string"}}},
  "$defs": {"size": {"type": "integer", "maximum": 50}}})");
const Json kNowSchema = Json::parse(R"({"type": "object", "properties": {}})");
const Json kEditArguments = Json::parse(R"json({
  "id": "42", "mode": "safe", "text": " é\"\\<a>, (x)\n\n{[</", "size": 7, "all": true,
  "note": null, "tags": ["x)", "y"]})json");

ReplyDemand DemandOfTools(ReplyDemand::Calls calls, bool strict = false) {
  return {
      .calls = calls,
      .tools = {{"edit", {&kEditSchema, "edit", strict}}, {"now", {&kNowSchema, "now", strict}}}};
}

ReplySyntax SyntaxOf(const ChatDialect& dialect, const ReplyDemand& demand,
                     std::string_view prompt = "") {
  ReplySyntax syntax{.reasoning = dialect.ReasoningAfter(prompt),
                     .tool_format = dialect.tool_format,
                     .reasoning_format = dialect.reasoning_format,
                     .argument_types = dialect.tool_format->ArgumentTypes(demand)};
  for (const auto& [name, schema] : demand.tools) syntax.tool_names.insert(name);
  return syntax;
}

ChatDialect DialectOf(const ToolFormat& format) {
  ChatDialect dialect;
  dialect.SetToolFormat(format);
  return dialect;
}

std::string SpansIn(const ToolFormat& format, std::string_view reply) {
  return Spans(SyntaxOf(DialectOf(format), DemandOfTools(ReplyDemand::Calls::kAllowed)), reply);
}

// What a template's family can take in one assistant's message, and how the reply then ends.
struct TemplateCase {
  std::string source;  // Or a file's name.
  const ToolFormat* format;
  std::string end = "<|im_end|>";
  bool has_text = true;
  bool has_reasoning = false;
  bool has_two_calls = true;
};

class ToolFormatsTest : public testing::Test {
 protected:
  static const Vocabulary& vocabulary() {
    static const std::unique_ptr<Model> kModel =
        Model::Load(KVKEEP_TEST_MODELS "/llama.gguf").value();
    return kModel->vocabulary();
  }

  // How many bytes a model that wants to write `reply` is let to, or npos if it can and then end.
  size_t Refused(const ReplySyntax& syntax, const ReplyDemand& demand, std::string_view reply) {
    ReplyConstraint constraint(vocabulary(), std::make_shared<ReplySyntax>(syntax),
                               ReplyGrammar(syntax, demand).value(), idle_thread_);
    Sampler sampler({.temperature = 0}, {});
    std::vector<float> logits(vocabulary().size());
    for (size_t i = 0; i <= reply.size(); ++i) {
      const Token token =
          i < reply.size() ? static_cast<uint8_t>(reply[i]) : vocabulary().size() - 1;
      logits[token] = 1;
      EXPECT_TRUE(constraint.Choose(sampler, logits, Instant::max()) && constraint.status());
      if (constraint.chosen() != token) return i;
      constraint.Accept(token);
      logits[token] = 0;
    }
    return std::string::npos;
  }

  // The part of `reply` from the first byte that is refused, or "ok".
  std::string RefusedPart(const ToolFormat& format, const ReplyDemand& demand,
                          std::string_view reply) {
    const size_t at = Refused(SyntaxOf(DialectOf(format), demand), demand, reply);
    return at == std::string::npos ? "ok" : std::string(reply.substr(at));
  }

  // The template's own rendering of some calls parses back to them and passes each grammar. Since
  // the next prompt has it right after the last, a reply that is sent back is a hit.
  void ExpectRoundTrip(const TemplateCase& given, const std::string& source) {
    using enum ReplyDemand::Calls;
    const ChatRenderer renderer(vocabulary(), {.template_source = source});
    ASSERT_EQ(renderer.dialect().tool_format, given.format)
        << renderer.dialect().tool_format->name();
    Json chat = {{"messages", Json::array({{{"role", "user"}, {"content", "Go."}}})},
                 {"add_generation_prompt", true}};
    for (const auto& [name, schema] : DemandOfTools(kAllowed).tools) {
      chat["tools"].push_back(
          {{"type", "function"}, {"function", {{"name", name}, {"parameters", *schema.schema}}}});
    }
    const auto render = [&] {
      const Result<RenderedChat> rendered = renderer.Render(chat);
      EXPECT_TRUE(rendered) << rendered.error().message;
      return rendered ? rendered->text : "";
    };
    const std::string first = render();
    ASSERT_THAT(first, HasSubstr("edit"));

    Json message = {{"role", "assistant"}, {"content", given.has_text ? "So <" : ""}};
    if (given.has_reasoning) message["reasoning_content"] = "Hm.";
    std::string spans =
        fmt::format("{}{}", given.has_reasoning ? "R[Hm.]" : "", given.has_text ? "T[So <]" : "");
    std::vector<std::pair<std::string, Json>> calls = {{"edit", kEditArguments}};
    if (given.has_two_calls) calls.insert(calls.begin(), {"now", Json::object()});
    for (const auto& [name, arguments] : calls) {
      message["tool_calls"].push_back({{"id", "call_" + name},
                                       {"type", "function"},
                                       {"function", {{"name", name}, {"arguments", arguments}}}});
      spans += fmt::format("C[{}]A[{}]", name, SpacedJson(arguments));
    }
    chat["messages"].push_back(message);
    for (const auto& [name, arguments] : calls) {
      chat["messages"].push_back(
          {{"role", "tool"}, {"content", "Result of " + name}, {"tool_call_id", "call_" + name}});
    }
    const std::string second = render();
    ASSERT_THAT(second, StartsWith(first));
    EXPECT_THAT(second, HasSubstr("Result of edit"));

    const std::string reply =
        second.substr(first.size(), second.find(given.end, first.size()) - first.size());
    SCOPED_TRACE(reply);
    for (const ReplyDemand& demand :
         {DemandOfTools(kAllowed), DemandOfTools(kAllowed, /*strict=*/true),
          DemandOfTools(kRequired)}) {
      if (demand.calls == kRequired && given.has_text) continue;
      const ReplySyntax syntax = SyntaxOf(renderer.dialect(), demand, first);
      EXPECT_EQ(demand.NeedsGrammar() ? ParseInPieces(syntax, reply, 1, 1) : Spans(syntax, reply),
                spans);
      EXPECT_EQ(Refused(syntax, demand, reply), std::string::npos);
      // The size is over its maximum.
      std::string wrong = reply;
      const size_t at = wrong.find('7', wrong.find("size"));
      EXPECT_EQ(Refused(syntax, demand, wrong.insert(at, "7")), at + 1);
    }
  }

 private:
  IdleThread idle_thread_;
};

// ChatML, with `calls` after an assistant's text. `c` is a call's function.
std::string ChatMlWith(std::string_view before, std::string_view call, std::string_view between,
                       std::string_view after, std::string_view head = "{{ tools | tojson }}") {
  return fmt::format(
      "{}{{% for m in messages %}}<|im_start|>{{{{ m.role + ':' + m.content }}}}"
      "{{% for each in m.tool_calls %}}{{% set c = each.function %}}"
      "{{{{ '{}' if loop.first else '{}' }}}}{}{{{{ '{}' if loop.last }}}}"
      "{{% endfor %}}<|im_end|>{{% endfor %}}<|im_start|>assistant:",
      head, before, between, call, after);
}

std::string EachArgument(std::string_view before, std::string_view between,
                         std::string_view after) {
  return fmt::format(
      "{{% for k, v in c.arguments.items() %}}"
      "{{{{ '{}' + k + '{}' + (v if v is string else v | tojson) + '{}' }}}}{{% endfor %}}",
      before, between, after);
}

constexpr std::string_view kPlainChatMl =
    "{% for m in messages %}<|im_start|>{{ m.role + ':' + m.content }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant:";

TEST_F(ToolFormatsTest, CallsRoundTripThroughATemplateOfEachFormat) {
  const std::string plain(kPlainChatMl);
  const std::vector<TemplateCase> cases = {
      {plain, &GenericFormat()},
      {"{{ tools | tojson }} in <tool_call>" + plain, &HermesFormat()},
      {"List of tools: [{{ tools | tojson }}]" + plain, &Lfm2Format()},
      {ChatMlWith("\\n\\n",
                  "{{ '<tool_call>\\n<function=' + c.name + '>\\n' }}" +
                      EachArgument("<parameter=", ">\\n", "\\n</parameter>\\n") +
                      "{{ '</function>\\n</tool_call>' }}",
                  "\\n", ""),
       &Qwen3XmlFormat()},
      {ChatMlWith("",
                  "<tool_call>{{ c.name }}" +
                      EachArgument("<arg_key>", "</arg_key><arg_value>", "</arg_value>") +
                      "</tool_call>",
                  "", ""),
       &Glm47Format()},
      {ChatMlWith("\\n",
                  "<tool_call>{{ c.name + '\\n' }}" +
                      EachArgument("<arg_key>", "</arg_key>\\n<arg_value>", "</arg_value>\\n") +
                      "</tool_call>",
                  "\\n", ""),
       &Glm45Format()},
      {.source = ChatMlWith(
           "", "[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ each.id }}[ARGS]{{ c.arguments | tojson }}", "",
           "", "{{ tools | tojson }} [THINK]Why[/THINK]"),
       .format = &MistralFormat(),
       .has_reasoning = true},
      {.source = ChatMlWith("[TOOL_CALLS] [", "{{ dict(c, id=each.id) | tojson }}", ", ", "]"),
       .format = &MistralListFormat(),
       .has_text = false},
      {ChatMlWith("<｜tool▁calls▁begin｜>",
                  "<｜tool▁call▁begin｜>{{ c.name }}<｜tool▁sep｜>{{ '' + c.arguments "
                  "}}<｜tool▁call▁end｜>",
                  "", "<｜tool▁calls▁end｜>", ""),
       &DeepSeekV31Format()},
      {ChatMlWith("<｜tool▁calls▁begin｜>",
                  "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ c.name + '\\n```json\\n' + "
                  "c.arguments + '\\n```' }}<｜tool▁call▁end｜>",
                  "\\n", "<｜tool▁calls▁end｜>", ""),
       &DeepSeekV3Format()},
      {.source = ReadSmallFile(KVKEEP_TEST_OWN_TEMPLATES "/harmony.jinja", 1 << 20).value(),
       .format = &HarmonyFormat(),
       .end = "<|call|>",
       .has_text = false,
       .has_reasoning = true,
       .has_two_calls = false}};
  for (const TemplateCase& each : cases) {
    SCOPED_TRACE(each.format->name());
    ExpectRoundTrip(each, each.source);
  }
}

// The names are those of llama.cpp's models/templates. The files belong to the models' publishers.
TEST_F(ToolFormatsTest, CallsRoundTripThroughTheModelsOwnTemplates) {
  const char* folder = std::getenv("KVKEEP_TEST_TEMPLATES");  // NOLINT(concurrency-mt-unsafe)
  if (folder == nullptr) GTEST_SKIP() << "KVKEEP_TEST_TEMPLATES names no folder of real templates";
  const std::vector<TemplateCase> cases = {
      {.source = "GLM-4.7-Flash",
       .format = &Glm47Format(),
       .end = "<|observation|>",
       .has_reasoning = true},
      {"HuggingFaceTB-SmolLM3-3B", &GenericFormat()},
      {"LFM2.5-Instruct", &Lfm2Format()},
      {.source = "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
       .format = &Qwen3XmlFormat(),
       .has_reasoning = true},
      {"Qwen-Qwen2.5-7B-Instruct", &HermesFormat()},
      {.source = "Qwen-Qwen3-0.6B", .format = &HermesFormat(), .has_reasoning = true},
      {"Qwen3-Coder", &Qwen3XmlFormat()},
      {.source = "Qwen3.5-4B", .format = &Qwen3XmlFormat(), .has_reasoning = true},
      {"deepseek-ai-DeepSeek-V3.1", &DeepSeekV31Format(), "<｜end▁of▁sentence｜>"},
      {"google-gemma-2-2b-it", &GenericFormat(), "<end_of_turn>"},
      {.source = "meta-llama-Llama-3.2-3B-Instruct",
       .format = &Llama3JsonFormat(),
       .end = "<|eot_id|>",
       .has_text = false,
       .has_two_calls = false},
      {"microsoft-Phi-3.5-mini-instruct", &GenericFormat(), "<|end|>"},
      {.source = "mistralai-Ministral-3-14B-Reasoning-2512",
       .format = &MistralFormat(),
       .has_reasoning = true},
      {.source = "mistralai-Mistral-Nemo-Instruct-2407",
       .format = &MistralListFormat(),
       .has_text = false},
      {.source = "openai-gpt-oss-120b",
       .format = &HarmonyFormat(),
       .end = "<|call|>",
       .has_text = false,
       .has_reasoning = true,
       .has_two_calls = false}};
  for (TemplateCase each : cases) {
    SCOPED_TRACE(each.source);
    const auto file = std::filesystem::path(folder) / (each.source + ".jinja");
    const std::string source = ReadSmallFile(file, 1 << 20).value();
    ExpectRoundTrip(each, source);
    if (!std::exchange(each.has_text, false)) continue;
    ExpectRoundTrip(each, source);
  }
}

TEST_F(ToolFormatsTest, TextBesideACallInMistralsListFollowsItsResult) {
  const Json chat = Json::parse(R"({"messages": [
      {"role": "assistant", "content": "So.", "tool_calls": [{"id": "123456789"}]},
      {"role": "tool", "content": "4", "tool_call_id": "123456789"}]})");
  EXPECT_EQ(DialectOf(MistralListFormat()).Prepare(chat).value_or(Json()),
            Json::parse(R"({"messages": [
      {"role": "assistant", "content": "", "tool_calls": [{"id": "123456789"}]},
      {"role": "tool", "content": "4\n\nWith the call, you wrote: So.", "tool_call_id": "123456789"}]})"));
}

TEST_F(ToolFormatsTest, AListOfCallsIsReadAsSmolLm2WritesIt) {
  const std::string calls = R"(C[now]A[{}]C[edit]A[{"id": "1"}])";
  EXPECT_EQ(SpansIn(GenericFormat(), R"(<tool_call>[{"name": "now", "arguments": {}}, )"
                                     R"({"name": "edit", "arguments": {"id": "1"}}]</tool_call>)"),
            calls);
  EXPECT_EQ(SpansIn(GenericFormat(),
                    "<tool_call>[\n{\"name\": \"now\"},\n"
                    "{'name': 'edit', 'arguments': {'id': '1'}}\n]</tool_call>, so"),
            calls + "T[, so]");
  EXPECT_EQ(SpansIn(GenericFormat(), R"(<tool_call>{"name": "now"}</tool_call>)"), "C[now]A[{}]");
}

TEST_F(ToolFormatsTest, WhatIsNoCallStaysTextInEveryFormat) {
  for (const auto& [format, text] : std::vector<std::pair<const ToolFormat*, std::string>>{
           {&GenericFormat(), "a\n<tool_call>[1]</tool_call>"},
           {&Qwen3XmlFormat(), "a\n\n<tool_call>\n{\"name\": \"now\"}\n</tool_call>"},
           {&Qwen3XmlFormat(), "<tool_call>\n<function=edit>\n<parameter=id>\nnever closed"},
           {&Glm47Format(),
            "<tool_call>edit<arg_key>id</arg_key>x<arg_value>1</arg_value></tool_call>"},
           {&MistralFormat(), "[TOOL_CALLS]now[ARGS]nothing"},
           {&DeepSeekV31Format(), "<｜tool▁calls▁begin｜>now"},
           {&DeepSeekV31Format(), "<｜tool▁calls▁begin｜><ｎow<｜tool▁sep｜>{}"},
           {&Lfm2Format(), "<|tool_call_start|>[edit(1)]<|tool_call_end|>"},
           {&Lfm2Format(), "<|tool_call_start|>[edit(id=1 + 2)]<|tool_call_end|>"}}) {
    EXPECT_EQ(SpansIn(*format, text), "T[" + text + "]");
  }
}

TEST_F(ToolFormatsTest, TheSchemaGivesTheTypeOfAValueBetweenTags) {
  const auto value = [](std::string_view name, std::string_view text) {
    const std::string spans =
        SpansIn(Qwen3XmlFormat(),
                fmt::format("<tool_call><function=edit><parameter={}>{}</parameter></function>",
                            name, text));
    return spans.substr(spans.find(": ") + 2, spans.size() - spans.find(": ") - 4);
  };
  EXPECT_EQ(value("id", "\ntrue\n"), R"("true")");
  EXPECT_EQ(value("id", "\n\n1\n\n"), R"("\n1\n")");
  EXPECT_EQ(value("id", "\n"), R"("")");
  EXPECT_EQ(value("size", "\n12\n"), "12");
  EXPECT_EQ(value("size", "twelve"), R"("twelve")");
  EXPECT_EQ(value("note", "None"), "null");
  EXPECT_EQ(value("note", "12"), R"("12")");
  EXPECT_EQ(value("tags", "['</', \"</parameter>\"]"), R"(["</", "</parameter>"])");
  EXPECT_EQ(value("unlisted", "[1]"), "[1]");
  EXPECT_EQ(value("unlisted", "\"a\""), R"("\"a\"")");
}

TEST_F(ToolFormatsTest, AStringBetweenTagsIsSentAsItComes) {
  const ReplySyntax syntax =
      SyntaxOf(DialectOf(Qwen3XmlFormat()), DemandOfTools(ReplyDemand::Calls::kAllowed));
  EXPECT_EQ(ReplyParser(syntax)
                .Append("<tool_call>\n<function=edit>\n<parameter=text>\na\nb\n</p")
                .back()
                .text,
            R"({"text": "a\nb)");
}

TEST_F(ToolFormatsTest, PythonsLiteralsBecomeJson) {
  EXPECT_EQ(SpansIn(Lfm2Format(),
                    "<|tool_call_start|>[edit(a='it\\'s', b=(1, None), c={'d': False},)]"
                    "<|tool_call_end|>Done."),
            R"(C[edit]A[{"a": "it's", "b": [1, null], "c": {"d": false}}]T[Done.])");
}

TEST_F(ToolFormatsTest, HarmonysChannelsAreReasoningTextAndCalls) {
  const std::string reasoning = "<|channel|>analysis<|message|>a<b\n<|end|><|start|>assistant";
  const ReplySyntax plain{.reasoning = ReplySyntax::Reasoning::kOpenedByPrompt,
                          .reasoning_format = &HarmonyChannels()};
  EXPECT_EQ(Spans(plain, reasoning + "<|channel|>final<|message|>c <|"), "R[a<b\n]T[c <|]");
  EXPECT_EQ(Spans(plain, reasoning + "<|channel|>fin"), "R[a<b\n]");
  EXPECT_EQ(Spans(plain, "today"), "T[today]");
  for (const char* header : {"<|channel|>commentary to=functions.now <|constrain|>json",
                             "<|channel|>analysis to=functions.now code",
                             " to=functions.now<|channel|>commentary json"}) {
    EXPECT_EQ(SpansIn(HarmonyFormat(), fmt::format("{}<|channel|>commentary<|message|>So<|end|>"
                                                   "<|start|>assistant{}<|message|>{{}}",
                                                   reasoning, header)),
              "R[a<b\n]T[So]C[now]A[{}]");
  }
  ReplyParser parser(plain, StopStrings({"a", "final"}));
  EXPECT_EQ(parser.Append(reasoning + "<|channel|>final<|message|>xa").back().text, "x");
}

TEST_F(ToolFormatsTest, HarmonysAnswerInJsonHasItsHeader) {
  const ReplyDemand demand{.json = JsonSchema{&kNowSchema}};
  const std::string reasoning = "<|channel|>analysis<|message|>a<|end|><|start|>assistant";
  EXPECT_EQ(RefusedPart(HarmonyFormat(), demand, reasoning + "<|channel|>final<|message|>{}"),
            "ok");
  EXPECT_EQ(RefusedPart(HarmonyFormat(), demand, reasoning + "{}"), "{}");
}

TEST_F(ToolFormatsTest, ACallThatHasBegunIsHeldToItsSchemaAndTextIsNot) {
  const auto refused = [&](std::string_view reply) {
    return RefusedPart(GenericFormat(), DemandOfTools(ReplyDemand::Calls::kAllowed), reply);
  };
  const std::string edit = R"(<tool_call>[{"name": "edit", "arguments": )";
  const std::string whole = edit + R"({"id": "", "text": ""}}]</tool_call>)";
  EXPECT_EQ(refused("Any \xFF text, even <tool_cal"), "ok");
  EXPECT_EQ(refused("So " + whole + "\nand " + whole + "\nDone."), "ok");
  EXPECT_EQ(
      refused(edit +
              R"({"all": true, "id": "", "size": 1, "text": "", "mode": "fast"}}]</tool_call>)"),
      "ok");
  EXPECT_EQ(refused(edit + R"({"properties": {)"), R"(properties": {)");
  EXPECT_EQ(refused(edit + R"({"id": "1"})"), "}");
  EXPECT_EQ(refused(R"(<tool_call>[{"name": "other")"), R"(other")");
  EXPECT_EQ(refused(whole + edit + "1"), "1");
}

TEST_F(ToolFormatsTest, AnObjectThatIsMeantToHaveOtherPropertiesMay) {
  const auto refused = [&](std::string_view object) {
    const Json schema = {{"properties", {{"a", Json::parse(object)}}}};
    return RefusedPart(
        HermesFormat(), {.calls = ReplyDemand::Calls::kAllowed, .tools = {{"f", {&schema}}}},
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": {\"x\": 1}}}\n</tool_call>");
  };
  EXPECT_EQ(refused(R"({"type": "object", "properties": {}})"), "ok");
  EXPECT_EQ(refused(R"({"properties": {"b": {}}, "additionalProperties": true})"), "ok");
  EXPECT_EQ(refused(R"({"patternProperties": {"^x": {}}, "additionalProperties": false})"), "ok");
  EXPECT_THAT(refused(R"({"properties": {"b": {}}})"), StartsWith("x"));
}

TEST_F(ToolFormatsTest, AMarkInReasoningBeginsNoCall) {
  const ReplyDemand demand = DemandOfTools(ReplyDemand::Calls::kAllowed);
  const ReplySyntax syntax = SyntaxOf({.reasons = true}, demand);
  EXPECT_EQ(Refused(syntax, demand, "<think><tool_call>?</think>No"), std::string::npos);
  EXPECT_EQ(Refused(syntax, demand, "<think></think><tool_call>?"), 26);
}

TEST_F(ToolFormatsTest, LlamasAnswerInJsonIsNotTakenForACall) {
  const ReplyDemand demand = DemandOfTools(ReplyDemand::Calls::kAllowed);
  EXPECT_EQ(RefusedPart(Llama3JsonFormat(), demand, R"({"name": "now", "age": 1})"), "ok");
  EXPECT_EQ(RefusedPart(Llama3JsonFormat(), demand, R"(Say {"name": "now", "parameters": 1)"),
            "ok");
  EXPECT_EQ(RefusedPart(Llama3JsonFormat(), demand, R"( {"name": "now", "parameters": 1)"), "1");
}

TEST_F(ToolFormatsTest, NoSchemaThatWasNotAskedToBeFollowedFailsAGrammar) {
  for (
      const char* text :
      {R"({"type": "string"})", R"({"$ref": "#"})", R"({"properties": 1, "required": [1, "a"]})",
       R"({"properties": {"a": false, "b": {"$ref": "#/no"}, "c": {"enum": []}, "d": {"type": 1}}})",
       R"({"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}, {"$ref": "#/properties/a"}]}}})",
       R"({"properties": {"a": {"type": "array", "minItems": 2000000}, "": {"$ref": 1}}})"}) {
    const Json schema = Json::parse(text);
    for (const ToolFormat* format : {&GenericFormat(), &Qwen3XmlFormat(), &Lfm2Format()}) {
      const ReplyDemand demand{.calls = ReplyDemand::Calls::kRequired, .tools = {{"f", {&schema}}}};
      EXPECT_EQ(RefusedPart(*format, demand, "?"), "?") << text;
    }
    EXPECT_EQ(RefusedPart(GenericFormat(),
                          {.calls = ReplyDemand::Calls::kAllowed, .tools = {{"f", {&schema}}}},
                          "<tool_call>?"),
              "?")
        << text;
  }
}

TEST_F(ToolFormatsTest, AStrictStringWithAPatternKeepsItsQuotesBetweenTags) {
  Json schema = Json::parse(R"({"properties": {"a": {"type": "string", "pattern": "^x+$"}}})");
  const ReplyDemand demand{.calls = ReplyDemand::Calls::kRequired,
                           .tools = {{"f", {&schema, "f", /*strict=*/true}}}};
  const ReplySyntax syntax = SyntaxOf(DialectOf(Glm47Format()), demand);
  const std::string head = "<tool_call>f<arg_key>a</arg_key><arg_value>";
  const std::string reply = head + R"("xx"</arg_value></tool_call>)";
  EXPECT_EQ(RefusedPart(Glm47Format(), demand, reply), "ok");
  EXPECT_EQ(Spans(syntax, reply), R"(C[f]A[{"a": "xx"}])");
  EXPECT_EQ(RefusedPart(Glm47Format(), demand, head + "\"y"), "y");
  schema["minProperties"] = 1;
  EXPECT_EQ(ReplyGrammar(syntax, demand).error().field, "f.minProperties");
}

TEST_F(ToolFormatsTest, OnlyStrictSchemasKeepAGrammarOverItsSize) {
  const auto bytes = [](bool strict, size_t max_bytes) {
    return ReplyGrammar({.tool_format = &HermesFormat()},
                        DemandOfTools(ReplyDemand::Calls::kAllowed, strict), max_bytes)
        ->gbnf.size();
  };
  EXPECT_LT(bytes(/*strict=*/false, 1), bytes(/*strict=*/false, SIZE_MAX));
  EXPECT_EQ(bytes(/*strict=*/true, 1), bytes(/*strict=*/true, SIZE_MAX));
}

TEST_F(ToolFormatsTest, ParametersThatShareASchemaShareItsStringsAndABudget) {
  Json schema = Json::parse(R"({"additionalProperties": {"const": "x"}})");
  for (int i = 0; i < 1000; ++i) schema["required"].push_back(std::to_string(i));
  const JsonSchema tool{.schema = &schema, .path = "f"};
  const ToolParameters constants(tool);
  EXPECT_TRUE(constants.list().front().listed_strings.at(0).data() ==
              constants.list().back().listed_strings.at(0).data());

  schema["additionalProperties"] = Json::object();
  schema["additionalProperties"]["description"] = std::string(3200, 'x');
  for (int i = 0; i < 1000; ++i) schema["additionalProperties"]["type"].push_back("null");
  ToolParameters types(tool);
  EXPECT_TRUE(types.list().front().types == kNullType);
  EXPECT_TRUE(types.list().back().types == kEveryType);
  int64_t budget = 2000;
  EXPECT_TRUE(types.Extract(types.list().front(), budget).has_value());
  EXPECT_LT(budget, 900);  // 1,000 for the types, and 100 for the description.
}

TEST_F(ToolFormatsTest, MarksInAnOldCallAreEscaped) {
  Json chat = Json::parse(R"({"messages": [{"role": "assistant", "content": "", "tool_calls": [
    {"function": {"name": "f", "arguments": {"a": "<b><think><|tool_call_end|>"}}}]}]})");
  Lfm2Format().PrepareChat(chat, {.calls = true});
  EXPECT_EQ(
      chat["messages"][0].value("content", ""),
      "<|tool_call_start|>[f(a=\"<b>\\u003cthink>\\u003c|tool_call_end|>\")]<|tool_call_end|>");
}

TEST_F(ToolFormatsTest, AGenericResultWithALineBreakIsQuoted) {
  Json chat = Json::parse(R"({"messages": [
    {"role": "tool", "content": "a b"}, {"role": "tool", "content": "c\nd"}]})");
  GenericFormat().PrepareChat(chat, {});
  EXPECT_THAT(chat["messages"][0].value("content", ""),
              StartsWith("The result of the call is: a b\nThe result of the call is: \"c\\nd\"\n"));
}

}  // namespace
}  // namespace kvkeep
