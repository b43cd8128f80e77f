#include "schema_grammar_test.h"

#include <fmt/format.h>

#include "server/chat/tool_formats/tool_format.h"

namespace kvkeep {
namespace {

TEST_F(SchemaGrammarTest, PropertiesComeInTheSchemasOrder) {
  Expect(R"({"properties": {"z": {"type": "null"}, "a": {"const": "x"}, "m": {"type": "boolean"}},
             "required": ["a"]})",
         {R"({"a": "x"})", R"({"z": null, "a": "x", "m": true})", R"({"a": "x", "m": false})"},
         {"{}", R"({"a": "x", "z": null})", R"({"a": "x", })", R"({"a": "x", "b": 1})"});
}

TEST_F(SchemaGrammarTest, AnyValueIsValidJson) {
  Expect("{}", {R"({"a": [1, -0.5e3, "é\n\ud83e\udd99", {}], "": null})"},
         {"01", "[1, ]", "\"\n\"", R"("\ud83e")", R"("\x")", "{", ""});
}

TEST_F(SchemaGrammarTest, EnumsMayShareBeginnings) {
  Expect(R"({"enum": ["é", "è", "a\"", 1, 12, null, {"a": [1, 2]}]})",
         {R"("é")", R"("è")", R"("a\"")", "1", "12", "null", R"({"a": [1, 2]})"},
         {R"("a")", "2", "123"});
}

TEST_F(SchemaGrammarTest, ReferencesMayRecur) {
  Expect(R"({"$ref": "#/$defs/n", "$defs": {"n": {"required": ["next"], "properties":
             {"next": {"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}}}}})",
         {R"({"next": {"next": null}})"}, {R"({"next": {}})", "null"});
}

TEST_F(SchemaGrammarTest, LengthsAreExact) {
  const auto text = [](size_t size) { return '"' + std::string(size, 'a') + '"'; };
  Expect(R"({"minLength": 257, "maxLength": 600})", {text(257), text(513), text(600)},
         {text(256), text(601)});
  Expect(R"({"minItems": 2, "maxItems": 3})", {"[1, 2]", "[1, 2, 3]"}, {"[1]", "[1, 2, 3, 4]"});
}

TEST_F(SchemaGrammarTest, NumbersObeyTheirLimits) {
  Texts valid;
  Texts invalid;
  for (int quarters = -60; quarters <= 60; ++quarters) {
    const bool fits = quarters > -42 && quarters <= 45 && quarters % 3 == 0;
    (fits ? valid : invalid).push_back(fmt::format("{}", quarters / 4.0));
  }
  Expect(R"({"exclusiveMinimum": -10.5, "maximum": 11.25, "multipleOf": 0.75})", valid, invalid);
  Expect(R"({"type": "integer", "minimum": -5, "exclusiveMaximum": 100})", {"-5", "0", "99"},
         {"-6", "100", "1.5", "-0", "007"});
}

TEST_F(SchemaGrammarTest, PatternsAndFormatsAreEnforced) {
  Expect(R"({"pattern": "^(a|\\d{2,3})+\"[^x]$", "maxLength": 6})", {R"("a12\"é")"},
         {R"("a1\"y")", R"("a\"x")", R"("aaaaa\"y")"});
  Expect(R"({"pattern": "b"})", {R"("abc")"}, {R"("ac")"});
  for (const auto& [format, valid, invalid] : std::vector<std::array<std::string, 3>>{
           {"date", "2024-02-29", "2100-02-29"},
           {"time", "23:59:59Z", "24:00:00Z"},
           {"date-time", "2024-04-30T01:02:03.5+02:00", "2024-04-31T01:02:03Z"},
           {"duration", "P1DT2H", "PT"},
           {"email", "a.b@example.org", "a@"},
           {"hostname", "a-b.example", "-a"},
           {"ipv4", "192.0.2.255", "192.0.2.256"},
           {"ipv6", "2001:db8::1", "1::2::3"},
           {"uri", "https://example.org/a?b#c", "a b"},
           {"uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"}}) {
    Expect(fmt::format(R"({{"format": "{}"}})", format), {'"' + valid + '"'},
           {'"' + invalid + '"'});
  }
}

TEST_F(SchemaGrammarTest, WhatCannotBeEnforcedIsRefusedOnlyIfStrict) {
  for (const auto& [schema, cause] : std::vector<std::array<std::string, 2>>{
           {R"({"items": {"contains": {"const": 1}}})", "'s.items.contains'"},
           {R"({"uniqueItems": true, "minItems": 2, "items": {"const": 1}})", "'s.uniqueItems'"},
           {R"({"oneOf": [{"type": "integer"}, {"minimum": 0}]})", "may fit two"},
           {R"({"oneOf": [{"type": "string"}, {"minimum": 0}]})", "may fit two"},
           {R"({"not": {"const": 1}})", "'s.not'"},
           {R"({"required": ["a"], "properties": {"a": false}})", "no value"},
           {R"x({"pattern": "(?<=a)"})x", "lookbehind"},
           {R"({"pattern": "a[ab]{40}$"})", "too complex"},
           {R"({"minimum": 2, "maximum": 1})", "no value"},
           {R"({"type": []})", "'s.type' must name types"},
           {R"({"type": null})", "'s.type' must name types"},
           {R"({"type": {"a": "string"}})", "'s.type' must name types"},
           {R"({"$ref": "other.json"})", "'s.$ref'"}}) {
    EXPECT_THAT(Refusal(schema), testing::HasSubstr(cause));
    EXPECT_TRUE(Compile(schema, /*strict=*/false)) << schema;
  }
  Expect(R"({"items": {"type": "null"}, "contains": false})", {"[null, null]"}, {"[1]"},
         /*strict=*/false);
}

TEST_F(SchemaGrammarTest, ASchemaPastALimitIsRefusedStrictOrNot) {
  std::string values = "0";
  for (int value = 1; value <= 2048; ++value) values += fmt::format(",{}", value);
  for (const auto& [schema, cause] : std::vector<std::array<std::string, 2>>{
           {R"({"$ref": "#"})", "its own alternative"},
           {R"({"anyOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}}]})", "too complex"},
           {R"({"items": {"enum": [)" + values + "]}}", "'s.items.enum' is over the limit"},
           {R"({"minItems": 2000000})", "'s.minItems' is over the limit"}}) {
    EXPECT_THAT(Refusal(schema), testing::HasSubstr(cause));
    EXPECT_FALSE(Compile(schema, /*strict=*/false)) << schema;
  }
}

TEST_F(SchemaGrammarTest, AForcedToolPastALimitKeepsItsOutline) {
  const auto schema = nlohmann::ordered_json::parse(
      R"({"required": ["a"], "properties": {"a": {"type": "array", "minItems": 2000000}}})");
  const Grammar grammar =
      ReplyGrammar({.tool_format = &Llama3JsonFormat()},
                   {.calls = ReplyDemand::Calls::kRequired, .tools = {{"f", {&schema}}}})
          .value();
  EXPECT_TRUE(Matches(grammar.gbnf, R"({"name": "f", "parameters": {"a": [1]}})"));
  EXPECT_FALSE(Matches(grammar.gbnf, R"({"name": "f", "parameters": {"a": 1}})"));
  EXPECT_FALSE(Matches(grammar.gbnf, R"({"name": "f", "parameters": {}})"));
}

TEST_F(SchemaGrammarTest, ManyWaysToGoOnMakeAGrammarSlow) {
  const auto is_slow = [](int patterns) {
    nlohmann::ordered_json schema;
    for (int i = 0; i < patterns; ++i) {
      schema["anyOf"].push_back({{"pattern", fmt::format("^.#{}$", i)}});
    }
    return ReplyGrammar({}, {.json = JsonSchema{&schema}}).value().is_slow;
  };
  EXPECT_FALSE(is_slow(4));
  EXPECT_TRUE(is_slow(100));
}

TEST_F(SchemaGrammarTest, AForcedCallMayFollowReasoning) {
  const std::string grammar =
      ReplyGrammar({.reasoning = ReplySyntax::Reasoning::kMayOpen, .tool_format = &HermesFormat()},
                   {.calls = ReplyDemand::Calls::kRequired, .tools = {{"f", {}}}})
          .value()
          .gbnf;
  const std::string call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";
  EXPECT_TRUE(Matches(grammar, "<think>a </ <</think>\n\n" + call + "\n" + call));
  EXPECT_FALSE(Matches(grammar, "<think>a</think>b</think>" + call));
  EXPECT_FALSE(Matches(grammar, "No."));
}

}  // namespace
}  // namespace kvkeep
