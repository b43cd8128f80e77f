// Schemas in the forms that pydantic and zod write.
#include <fmt/format.h>

#include "schema_grammar_test.h"
#include "server/chat/tool_formats/tool_format.h"

namespace kvkeep {
namespace {

using ClientSchemasTest = SchemaGrammarTest;

std::string AsJson(const std::string& text) { return Json(text).dump(); }

// With the sampler's mark for each tilde.
std::string Marked(std::string text) {
  std::ranges::replace(text, '~', UniqueMembers::kMark[0]);
  return text;
}

std::string WithPattern(const std::string& pattern, const std::string& others = "") {
  return fmt::format(R"({{"type": "string", "pattern": {}{}}})", AsJson(pattern), others);
}

TEST_F(ClientSchemasTest, AUrlMayHaveALength) {
  const auto url = [](size_t length) {
    return AsJson("https://example.org/" + std::string(length - 20, 'a'));
  };
  ExpectStrictOrNot(
      R"({"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083})",
      {R"("http://localhost:8080/a%20b?c=d#e%20f")", url(300)},
      {R"("")", R"("example.org")", R"("http://a/%zz")", R"("http://a#%z")", url(2084)});
  Expect(R"({"format": "uri", "maxLength": 40})", {url(40)}, {url(41)});
  Expect(R"({"format": "uri", "maxLength": 500})", {url(500)}, {url(501)});
  Expect(R"({"format": "uri"})", {R"("s3://bucket/key")", R"("file:///tmp/a")", url(2000)}, {});
}

TEST_F(ClientSchemasTest, ATaggedUnionIsOneOf) {
  const std::string definitions = R"("$defs": {
      "Cat": {"type": "object", "properties": {"kind": {"const": "cat"}, "lives": {"type": "integer"}},
              "required": ["kind"]},
      "Dog": {"type": "object", "properties": {"name": {"type": "string"},
              "kind": {"enum": ["dog", "pup"], "default": "dog"}}, "required": ["name"]}},
      "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}])";
  ExpectStrictOrNot(R"({"discriminator": {"propertyName": "kind"}, )" + definitions + "}",
                    {R"({"kind": "cat", "lives": 9})", R"({"name": "a", "kind": "pup"})"},
                    {R"({"name": "a"})", R"({"name": "a", "kind": "cat"})"});
  Expect(R"({"oneOf": [{"const": 1, "title": "a"}, {"const": 2}, {"type": "string"}]})",
         {"2", R"("a")"}, {"3"});
}

TEST_F(ClientSchemasTest, ATagLeadsWhereARecursiveUnionNeedsThat) {
  Expect(R"({"discriminator": {"propertyName": "op"}, "oneOf": [
      {"properties": {"of": {"items": {"$ref": "#"}}, "op": {"const": "and"}}, "type": "object"},
      {"properties": {"of": {"items": {"$ref": "#"}}, "op": {"const": "or"}}, "type": "object"}]})",
         {R"({"op": "or", "of": [{"op": "and"}]})"}, {R"({"of": []})"});
}

TEST_F(ClientSchemasTest, PatternsMayLookAhead) {
  const std::string email = R"(^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([a-z0-9][a-z0-9-]*\.)+[a-z]{2,}$)";
  for (const std::string format : {"", R"(, "format": "email")"}) {
    ExpectStrictOrNot(WithPattern(email, format), {R"("a.b+c@mail.s3.example.org")"},
                      {R"(".a@b.org")", R"("a..b@c.org")", R"("a@b")"});
  }
  Expect(WithPattern(R"(^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$))"),
         {R"("-12.50")", R"(".5")"}, {R"("")", R"("+.")"});
  Expect(WithPattern(R"(^(?=.*[A-Z])(?=.*\d).{4,}$)"), {R"("a1bC")"}, {R"("a1bc")", R"("aBcd")"});
  Expect(WithPattern("a(?!b(?!c))"), {R"("xa")", R"("abc")", R"("abad")"}, {R"("ab")", R"("abd")"});
}

TEST_F(ClientSchemasTest, AHostsPatternMayCountItsLabelsAndItsWhole) {
  Expect(
      WithPattern(R"(^(?=.{1,253}$)[a-z-]{1,63}(\.[a-z-]{1,63})*$)", R"(, "format": "hostname")"),
      {R"("www.example.org")"}, {R"("a..b")", R"("a1")"});
}

TEST_F(ClientSchemasTest, PatternsMayHaveUnicodeClassesAndIgnoreCase) {
  Expect(WithPattern(R"(\A\p{Lu}\p{Ll}+\z)"), {R"("Émile")"}, {R"("émile")", R"("E1")"});
  Expect(WithPattern(R"(^\p{Extended_Pictographic}$)"), {R"("🦙")"}, {R"("a")"});
  Expect(WithPattern("(?i)^a[^b]$"), {R"("Ac")"}, {R"("aB")"});
}

TEST_F(ClientSchemasTest, APatternOverrulesOnlyATimeBesideIt) {
  Expect(WithPattern("^s3://", R"(, "format": "uri", "maxLength": 200)"), {R"("s3://b/key")"},
         {R"("s3:// <not a uri>")"});
  Expect(WithPattern(R"(^\d{4}-)", R"(, "anyOf": [{"format": "date"}, {"format": "ipv4"},
                                                  {"format": "time"}])"),
         {R"("2024-01-02")"}, {R"("1234-junk")"});
  Expect(WithPattern(R"(^\d\d:\d\d$)", R"(, "format": "time")"), {R"("10:30")"}, {R"("10")"});
  Expect(WithPattern("^c[a-z]{3,}$", R"(, "format": "cuid")"), {R"("cabc")"}, {R"("abcd")"});
}

TEST_F(ClientSchemasTest, APatternMayHaveALargeLength) {
  const auto text = [](size_t size) { return AsJson("#" + std::string(size - 1, 'a')); };
  Expect(WithPattern("^#", R"(, "maxLength": 3000)"), {text(3000)}, {text(3001), R"("a")"});
}

TEST_F(ClientSchemasTest, KeysAreHeldToo) {
  ExpectStrictOrNot(R"({"type": "object", "additionalProperties": {"type": "integer"},
                        "propertyNames": {"$ref": "#/$defs/k"}, "$defs": {"k": {"enum": ["a", "b"]}}})",
                    {"{}", R"({"b": 1, "a": 2})"}, {R"({"c": 1})", R"({"a": "x"})"});
  Expect(R"({"propertyNames": {"type": "string", "maxLength": 2}, "maxProperties": 1})",
         {R"({"ab": 1})"}, {R"({"abc": 1})", R"({"a": 1, "b": 1})"});
  Expect(R"({"patternProperties": {"^x": {"type": "integer"}, "y$": {"type": "null"}}})",
         {R"({"xa": 1, "ay": null})"}, {R"({"xy": 1})", R"({"xa": null})"});
  Expect(R"({"properties": {"m": {"minProperties": 2, "additionalProperties": {"const": 1}}}})",
         {R"({"m": {"a": 1, "b": 1}})"}, {R"({"m": {"a": 1}})", R"({"m": {"a": 1, "a": 2}})"});
}

TEST_F(ClientSchemasTest, KeywordsBesideAReferenceCount) {
  ExpectStrictOrNot(R"({"type": "object", "$ref": "#/$defs/a",
                        "$defs": {"a": {"properties": {"b": {"type": "null"}}, "required": ["b"]}}})",
                    {R"({"b": null})"}, {"{}", "1"});
  Expect(R"({"$ref": "#/$defs/a", "maxLength": 3, "$defs": {"a": {"enum": ["red", "green"]}}})",
         {R"("red")"}, {R"("green")"});
  Expect(R"({"anyOf": [{"type": "integer"}, {"type": "null"}], "gt": 3})", {"4", "null"}, {"3"});
}

TEST_F(ClientSchemasTest, AnAlternativeWithNoValueIsLeftOut) {
  ExpectStrictOrNot(R"({"anyOf": [{"not": {}}, {"type": "integer"}]})", {"1"}, {R"("a")"});
  ExpectStrictOrNot(R"({"properties": {"a": {"not": {}}, "b": {"type": "null"}}})",
                    {R"({"b": null})"}, {R"({"a": null})"});
}

TEST_F(ClientSchemasTest, TuplesHaveATypeForEachPlace) {
  for (const std::string keyword : {"prefixItems", "items"}) {
    ExpectStrictOrNot(
        R"({"type": "array", ")" + keyword + R"(": [{"type": "integer"}, {"type": "boolean"}]})",
        {"[1, true]"}, {R"(["a", true])", R"([1, "a"])", "[1]", "[1, true, 1]"});
  }
  Expect(R"({"items": [{"const": 1}, {"const": 2}], "additionalItems": {"const": 3},
             "minItems": 1, "maxItems": 4})",
         {"[1]", "[1, 2, 3, 3]"}, {"[]", "[1, 3]", "[1, 2, 3, 3, 3]"});
}

TEST_F(ClientSchemasTest, AllOfJoinsItsSchemas) {
  for (const std::string closed : {"", R"(, "additionalProperties": false)"}) {
    ExpectStrictOrNot(fmt::format(R"({{"allOf": [
            {{"type": "object", "properties": {{"a": {{"type": "integer"}}}}, "required": ["a"]{0}}},
            {{"type": "object", "properties": {{"b": {{"type": "boolean"}}}}, "required": ["b"]{0}}}]}})",
                                  closed),
                      {R"({"a": 1, "b": true})"},
                      {R"({"a": 1})", R"({"a": "x", "b": true})", R"("a")"});
  }
  Expect(R"({"type": "string", "allOf": [{"pattern": "^a.*"}, {"pattern": "b"}]})", {R"("acb")"},
         {R"("a")", R"("b")"});
  Expect(
      R"({"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]})",
      {R"({"a": 1})", R"({"b": 1})"}, {"{}"});
}

TEST_F(ClientSchemasTest, ASetHasNoItemTwice) {
  const auto set_of = [](const std::string& items) {
    return R"({"properties": {"s": {"uniqueItems": true, "items": )" + items +
           R"(}, "t": {"items": {"type": "integer"}}}})";
  };
  ExpectStrictOrNot(set_of(R"({"enum": [1, 2, 3]})"), {R"({"s": [3, 1]})"},
                    {R"({"s": [1, 2, 1]})"});
  ExpectStrictOrNot(set_of(R"({"type": "string"})"),
                    {R"({"s": ["b", "a,\"]", "ab"], "t": [1, 1]})"},
                    {R"({"s": ["a", "b", "a"]})", R"({"s": ["a", "\u0061"]})"});
  Expect(
      set_of("{}"), {Marked(R"({"s": [~1, 12, [1, 1], {"s": [1, 1]}]})")},
      {Marked(R"({"s": [~1, 1.0]})"), Marked(R"({"s": [~{"a": 1, "b": 2}, {"b": 2, "a": 1}]})")});
  Expect(R"({"uniqueItems": true, "minItems": 2, "maxItems": 3,
             "items": {"enum": [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}})",
         {"[0, 9]", "[2, 5, 7]"}, {"[1]", "[1, 1]", "[1, 2, 3, 4]"});
}

TEST_F(ClientSchemasTest, ASetWithNoNameIsMarked) {
  const std::string set = R"({"uniqueItems": true, "items": {"type": "string"}})";
  Expect(set, {Marked(R"([~"a", "b"])"), Marked("[~]")},
         {Marked(R"([~"a", "a"])"), R"(["a", "a"])"});
  Expect(R"({"items": )" + set + "}", {Marked(R"([[~"a", "b"], [~"a", "b"]])")},
         {Marked(R"([[~"a"], [~"b", "b"]])")});
  Expect(R"({"additionalProperties": )" + set + "}", {Marked(R"({"k": [~"a", "b"]})")},
         {Marked(R"({"k": [~"a", "a"]})")});
}

TEST_F(ClientSchemasTest, ASetLeavesListsOfItsNameAlone) {
  const Json set =
      Json::parse(R"({"properties": {"v": {"uniqueItems": true, "items": {"type": "string"}}}})");
  const Json list = Json::parse(R"({"properties": {"v": {"items": {"type": "boolean"}}}})");
  const auto call = [](const std::string& name, const std::string& value) {
    return Marked(fmt::format(R"({{"name": "{}", "parameters": {{"v": {}}}}})", name, value));
  };
  for (const bool strict : {true, false}) {
    const std::string grammar =
        ReplyGrammar({.tool_format = &Llama3JsonFormat()},
                     {.calls = ReplyDemand::Calls::kRequired,
                      .tools = {{"a", {&set, "a", strict}}, {"b", {&list, "b", strict}}}})
            .value()
            .gbnf;
    EXPECT_TRUE(Matches(grammar, call("b", "[true, true]")));
    EXPECT_TRUE(Matches(grammar, call("a", strict ? R"([~"x", "y"])" : R"(["x", "y"])")));
    EXPECT_FALSE(Matches(grammar, call("a", R"([~"x", "x"])")));
    EXPECT_EQ(Matches(grammar, call("a", R"(["x", "x"])")), !strict);
  }
}

TEST_F(ClientSchemasTest, AnItemThatCanOnlyRepeatIsNotBegun) {
  const auto reply = [&](const std::string& items, bool strict) {
    const std::string schema = R"({"required": ["s"], "properties": {"s": {"uniqueItems": true,
        "maxItems": 3, "items": )" +
                               items + "}}}";
    return ReplyOfRepeater(Compile(schema, strict).value(), ",01-\"s{:[ ]}", 200);
  };
  EXPECT_TRUE(reply(R"({"type": "integer"})", /*strict=*/false));
  EXPECT_TRUE(reply(R"({"format": "date"})", /*strict=*/true));
  EXPECT_EQ(reply(R"({"type": "integer", "minimum": 0, "maximum": 1})", /*strict=*/true),
            R"({"s": [0, 1]})");
}

TEST_F(ClientSchemasTest, NumbersAreKeysInQuotes) {
  ExpectStrictOrNot(R"({"type": "object", "propertyNames": {"$ref": "#/$defs/k"},
                        "$defs": {"k": {"enum": [1, 2], "type": "integer"}}})",
                    {R"({"1": "a", "2": "b"})"}, {R"({"3": "a"})", R"({1: "a"})"});
  Expect(R"({"propertyNames": {"type": "number"}, "required": ["1"]})", {R"({"1": 0})"}, {"{}"});
}

TEST_F(ClientSchemasTest, WithoutStrictAnObjectKeepsWhatCanBeHeld) {
  Expect(R"({"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}], "properties":
             {"kids": {"type": "array", "items": {"$ref": "#"}}, "a": {"type": "string"}, "b": {}}})",
         {R"({"kids": [{"a": "x"}], "b": 1})"}, {R"({"kids": [{"a": 1}]})"}, /*strict=*/false);
  Expect(R"({"type": "object", "properties": {"a": {"type": "integer"}}, "minProperties": 2})",
         {R"({"a": 1})"}, {R"("hello")", R"({"a": "x"})"}, /*strict=*/false);
}

TEST_F(ClientSchemasTest, AClosedObjectStaysClosedBesideAUnion) {
  Expect(R"({"properties": {"a": {}}, "additionalProperties": false, "anyOf": [{"required": ["a"]},
             {"properties": {"b": {}}, "required": ["b"], "additionalProperties": false}]})",
         {R"({"a": 1})"}, {R"({"b": 1})"});
}

TEST_F(ClientSchemasTest, IntegersMayHaveLargeStepsAndOldBounds) {
  Expect(R"({"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991,
             "multipleOf": 86400})",
         {"0", "604800", "-86400"}, {"86401"});
  ExpectStrictOrNot(R"({"type": "integer", "minimum": 0, "multipleOf": 1000})", {"0", "5000000"},
                    {"-1000", "5000001"});
  Expect(R"({"type": "integer", "minimum": 0, "exclusiveMinimum": true, "nullable": true})",
         {"1", "null"}, {"0"});
}

TEST_F(ClientSchemasTest, PydanticsFormatsAreEnforced) {
  for (const auto& [format, valid, invalid] :
       std::vector<std::array<std::string, 3>>{{"uuid4", "123e4567-e89b-42d3-a456-426614174000",
                                                "123e4567-e89b-12d3-a456-426614174000"},
                                               {"ipv4network", "192.0.2.128/25", "192.0.2.129/25"},
                                               {"ipv6network", "2001:db8::/32", "2001:db8::/16"},
                                               {"ipv4interface", "192.0.2.1/24", "192.0.2.1/33"},
                                               {"base64", "aGk=", "aGk"}}) {
    Expect(fmt::format(R"({{"format": "{}"}})", format), {AsJson(valid)}, {AsJson(invalid)});
  }
}

TEST_F(ClientSchemasTest, AModelThatRepeatsOneCharacterClosesAnyFormat) {
  for (const std::string format : {"date", "time", "date-time", "duration", "email", "hostname",
                                   "ipv4", "ipv6", "uri", "uuid", "base64", "path"}) {
    const std::string grammar = Compile(fmt::format(R"({{"format": "{}"}})", format)).value();
    for (const std::string liking : {"a", "1"}) {
      EXPECT_TRUE(ReplyOfRepeater(grammar, liking, 10'000)) << format << " " << liking;
    }
  }
  EXPECT_TRUE(ReplyOfRepeater(Compile(R"({"format": "unheard-of"})").value(), "a", 40'000));
  EXPECT_FALSE(ReplyOfRepeater(Compile(R"({"type": "string"})").value(), "a", 10'000));
}

}  // namespace
}  // namespace kvkeep
