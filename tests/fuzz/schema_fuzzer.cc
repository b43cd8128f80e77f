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
  const Automaton automaton = TextMatching(pattern, budget).value().value();
  int32_t state = 0;
  while (!text.empty()) {
    const char32_t next = TakeCharacter(text);
    const auto& edges = automaton.states[state].edges;
    const auto edge = std::ranges::find_if(edges, [&](const Automaton::Edge& each) {
      return each.characters.first <= next && next <= each.characters.last;
    });
    if (edge == edges.end()) return false;
    state = edge->target;
  }
  return automaton.states[state].accepts;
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

// A plain validator, for schemas that the strict compiler has accepted.
class Validator {
 public:
  explicit Validator(const Json& root) : root_(root) {}

  bool Fits(const Json& value, const Json& schema) const {
    if (!schema.is_object()) return schema == true;
    for (const auto& [keyword, rule] : schema.items()) {
      if (!Obeys(value, keyword, rule)) return false;
    }
    if (!value.is_object()) return true;
    const Json listed = schema.value("properties", Json());
    const Json others = schema.value("additionalProperties", Json(true));
    for (const auto& [name, member] : value.items()) {
      if (!Fits(member, listed.contains(name) ? listed[name] : others)) return false;
    }
    return true;
  }

 private:
  bool Obeys(const Json& value, const std::string& keyword, const Json& rule) const {
    const auto any = [&](const auto& test) { return std::any_of(rule.begin(), rule.end(), test); };
    if (keyword == "$ref") {
      return Fits(value, root_.at(Json::json_pointer(rule.get<std::string>().substr(1))));
    }
    if (keyword.ends_with("Of") && keyword != "multipleOf" && !keyword.starts_with("x-")) {
      return any([&](const Json& part) { return Fits(value, part); });
    }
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

  bool ArrayObeys(const Json& items, std::string_view keyword, const Json& rule) const {
    if (keyword == "minItems") return items.size() >= rule.get<double>();
    if (keyword == "maxItems") return items.size() <= rule.get<double>();
    const auto fits = [&](const Json& item) { return Fits(item, rule); };
    return keyword != "items" || std::all_of(items.begin(), items.end(), fits);
  }

  static bool StringObeys(const std::string& text, std::string_view keyword, const Json& rule) {
    if (keyword == "minLength") return CountCharacters(text) >= rule.get<double>();
    if (keyword == "maxLength") return CountCharacters(text) <= rule.get<double>();
    return keyword != "pattern" || Matches(rule.get<std::string>(), text);
  }

  const Json& root_;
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
    KVKEEP_CHECK(!strict || Validator(schema).Fits(*value, schema));
    return;
  }
}

}  // namespace kvkeep
