// JSON Schemas, and their patterns, to grammars. An input that is not JSON is taken for a pattern.
// libllama must accept each grammar, and what it then generates must be valid under the schema.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "fuzz/fuzz.h"
#include "server/grammar/regex.h"
#include "server/grammar/schema_grammar.h"
#include "server/llama/grammar_sampler.h"
#include "server/text/utf8.h"

namespace kvkeep {
namespace {

// A random text of ASCII that the grammar matches, unless it takes too long to come to an end.
std::optional<std::string> Generate(const std::string& gbnf, std::minstd_rand random) {
  // Its first tokens are the bytes, and its last ends a reply.
  static const VocabularyFile model = LoadVocabulary(KVKEEP_TEST_MODELS "/llama.gguf").value();
  GrammarSampler sampler = GrammarSampler::Create(model.vocabulary, gbnf).value();
  std::vector<Token> ascii(128);
  std::iota(ascii.begin(), ascii.end(), 0);
  const Token end = ascii[0] = model.vocabulary.size() - 1;
  for (std::string text; text.size() < 2 * kMaxJsonDepth;) {
    std::vector<Token> allowed = ascii;
    sampler.Filter(allowed);
    if (allowed.empty()) break;
    // Favours the quote, or a string would seldom end.
    const bool quotes = random() % 4 == 0 && std::ranges::find(allowed, '"') != allowed.end();
    const Token token = quotes ? '"' : allowed[random() % allowed.size()];
    if (token == end) return text;
    KVKEEP_CHECK(sampler.Accept(token));
    text += static_cast<char>(token);
  }
  return std::nullopt;
}

// By our own automaton, so this checks how one is written as a grammar, but not how it is built.
bool Matches(const std::string& pattern, std::string_view text) {
  WorkBudget budget(INT64_MAX);
  // One that is too complex alone may have been compiled within a format.
  const std::optional<Automaton> automaton = TextMatching(pattern, budget).value_or(std::nullopt);
  return !automaton || automaton->Accepts(text);
}

bool IsOfType(const Json& value, const Json& type) {
  if (type != "integer") return type == value.type_name();
  return value.is_number() && value.get<double>() == std::trunc(value.get<double>());
}

bool ObeysBound(double number, bool is_exact, std::string_view keyword, double bound) {
  if (keyword == "minimum") return number >= bound;
  if (keyword == "maximum") return number <= bound;
  if (keyword == "exclusiveMinimum") return number > bound || (!is_exact && number == bound);
  if (keyword == "exclusiveMaximum") return number < bound || (!is_exact && number == bound);
  if (keyword != "multipleOf" || !is_exact || bound != std::trunc(bound)) return true;
  return std::fmod(number, bound) == 0;
}

// The validator lets pass what it cannot tell, so it cannot say which schemas a value must not fit.
// This can for the plainest.
bool SurelyFits(const Json& value, const Json& schema) {
  if (value.is_number() || !schema.is_object() || schema.size() != 1) return false;
  if (schema.contains("type")) return schema["type"] == value.type_name();
  return !value.is_structured() && schema.contains("const") && schema["const"] == value;
}

// A plain validator, for schemas that the strict compiler has accepted.
class Validator {
 public:
  explicit Validator(const Json& root)
      : root_(root),
        may_intersect_(ToText(root).find("Of\"") != std::string::npos ||
                       ToText(root).find("$ref") != std::string::npos) {}

  // The compiler need not read all of an alternative that has no value, so one may be ill-formed,
  // or refer to itself.
  bool MayFit(const Json& value) const {
    try {
      return Fits(value, root_);
    } catch (const Json::exception&) {
      return true;
    }
  }

 private:
  bool Fits(const Json& value, const Json& schema) const {
    if (--steps_left_ < 0) return true;
    if (!schema.is_object()) return schema == true;
    for (const auto& [keyword, rule] : schema.items()) {
      const bool is_nullable = keyword == "type" && schema.value("nullable", Json()) == true;
      if (!(is_nullable && value.is_null()) && !Obeys(value, keyword, rule)) return false;
    }
    if (value.is_array()) return ItemsFit(value, schema);
    return !value.is_object() || MembersFit(value, schema);
  }

  bool ItemsFit(const Json& items, const Json& schema) const {
    const bool is_draft_7 = schema.value("items", Json()).is_array();
    const Json first = schema.value(is_draft_7 ? "items" : "prefixItems", Json::array());
    const Json rest = schema.value(is_draft_7 ? "additionalItems" : "items", Json(true));
    for (size_t i = 0; i < items.size(); ++i) {
      if (!Fits(items[i], i < first.size() ? first[i] : rest)) return false;
    }
    return true;
  }

  bool MembersFit(const Json& object, const Json& schema) const {
    const Json listed = schema.value("properties", Json());
    const Json patterns = schema.value("patternProperties", Json::object());
    Json others = schema.value("additionalProperties", Json(true));
    // An intersection of closed objects is taken as zod means it.
    if (others == false && may_intersect_ && listed.is_object()) others = true;
    for (const auto& [name, member] : object.items()) {
      bool is_listed = listed.contains(name);
      if (is_listed && !Fits(member, listed[name])) return false;
      for (const auto& [pattern, rule] : patterns.items()) {
        if (!Matches(pattern, name)) continue;
        if (!Fits(member, rule)) return false;
        is_listed = true;
      }
      if (!is_listed && !Fits(member, others)) return false;
      // A number's schema is taken for that number in quotes.
      const Json names = schema.value("propertyNames", Json(true));
      if (!Fits(name, names) && !Fits(ParseJson(name).value_or(Json(name)), names)) return false;
    }
    return true;
  }

  bool Obeys(const Json& value, const std::string& keyword, const Json& rule) const {
    const auto any = [&](const auto& test) { return std::any_of(rule.begin(), rule.end(), test); };
    if (keyword == "$ref") {
      return Fits(value, root_.at(Json::json_pointer(rule.get<std::string>().substr(1))));
    }
    const auto fits = [&](const Json& part) { return Fits(value, part); };
    if (keyword == "allOf") return std::all_of(rule.begin(), rule.end(), fits);
    const auto surely_fits = [&](const Json& part) { return SurelyFits(value, part); };
    if (keyword == "not") return !surely_fits(rule);
    if (keyword == "oneOf" && std::count_if(rule.begin(), rule.end(), surely_fits) > 1)
      return false;
    if (keyword == "anyOf" || keyword == "oneOf") return any(fits);
    if (keyword == "minProperties" && value.is_object()) return value.size() >= rule.get<double>();
    if (keyword == "maxProperties" && value.is_object()) return value.size() <= rule.get<double>();
    if (keyword == "const") return value == rule;
    if (keyword == "enum") return any([&](const Json& listed) { return value == listed; });
    if (keyword == "type") return any([&](const Json& type) { return IsOfType(value, type); });
    if (keyword == "required" && value.is_object()) {
      return !any([&](const Json& name) { return !value.contains(name.get<std::string>()); });
    }
    if (value.is_array()) return ArrayObeys(value, keyword, rule);
    if (value.is_string()) return StringObeys(value.get<std::string>(), keyword, rule);
    if (!value.is_number() || !rule.is_number()) return true;
    const bool is_exact = value.is_number_integer() && std::abs(value.get<double>()) < 0x1p53;
    return ObeysBound(value.get<double>(), is_exact, keyword, rule.get<double>());
  }

  static bool ArrayObeys(const Json& items, std::string_view keyword, const Json& rule) {
    if (keyword == "minItems") return items.size() >= rule.get<double>();
    if (keyword == "maxItems") return items.size() <= rule.get<double>();
    const auto is_alone = [&](const Json& item) { return std::ranges::count(items, item) == 1; };
    return keyword != "uniqueItems" || rule != true ||
           std::all_of(items.begin(), items.end(), is_alone);
  }

  static bool StringObeys(const std::string& text, std::string_view keyword, const Json& rule) {
    if (keyword == "minLength") return CountCharacters(text) >= rule.get<double>();
    if (keyword == "maxLength") return CountCharacters(text) <= rule.get<double>();
    return keyword != "pattern" || Matches(rule.get<std::string>(), text);
  }

  const Json& root_;
  const bool may_intersect_;
  mutable int steps_left_ = 1000;
};

}  // namespace

void Fuzz(std::string_view input) {
  const Json schema = ParseJson(input).value_or(Json{{"pattern", ToValidUtf8(input)}});
  // One that is not strict is the same where a strict one is accepted, and passes over the rest.
  for (const bool strict : {true, false}) {
    // A request's whole budget would take seconds to spend under the sanitizers.
    SchemaGrammar grammar("s", /*work_steps=*/200'000);
    const Result<std::string> root = grammar.Add({&schema, "s", strict}, /*must_be_object=*/false);
    if (!root) continue;
    const auto text = Generate("root ::= " + *root + "\n" + grammar.rules(), RandomFor(input));
    if (!text) return;
    const Result<Json> value = ParseJson(*text);
    KVKEEP_CHECK(value.has_value());
    KVKEEP_CHECK(!strict || Validator(schema).MayFit(*value));
    return;
  }
}

}  // namespace kvkeep
