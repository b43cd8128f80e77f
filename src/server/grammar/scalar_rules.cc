#include "server/grammar/scalar_rules.h"

#include <fmt/format.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "server/grammar/number_automata.h"
#include "server/grammar/text_automata.h"

namespace kvkeep {
namespace {

constexpr int64_t kCharacterWidth = 3;

// Half of a surrogate pair is no character, and many readers refuse it.
std::string CharacterRule(Gbnf& gbnf) {
  const std::string hex = gbnf.Rule("[0-9a-fA-F]");
  const std::string code = gbnf.Rule(fmt::format(
      R"([0-9a-cefA-CEF] {0} {0} {0} | [dD] ([0-7] {0} {0} | [89abAB] {0} {0} "\\u" [dD] [c-fC-F] {0} {0}))",
      hex));
  return gbnf.Rule(
      fmt::format(R"([ !#-\[\]-\uD7FF\uE000-\U0010FFFF] | "\\" (["\\/bfnrt] | "u" {}))", code));
}

GbnfTerm Quoted(const GbnfTerm& text) { return {R"("\"" )" + text.text + R"( "\"")", text.width}; }

GbnfTerm StringOfLength(Gbnf& gbnf, const SchemaNode::Counts& length) {
  GbnfTerm text = gbnf.Repeat(CharacterRule(gbnf), length.min, length.max);
  text.width *= kCharacterWidth;
  return Quoted(text);
}

// False if there is nothing to write.
bool CheckAutomaton(const std::optional<Automaton>& automaton, SchemaNode& node,
                    std::string_view keyword) {
  if (!automaton) {
    node.Refuse(keyword, "is too complex to enforce");
  } else if (automaton->states.empty()) {
    node.Refuse(keyword, "leaves no value that can be generated", ErrorCode::kInvalidArgument);
  }
  return automaton && !automaton->states.empty();
}

std::optional<RegexNode> ReadRegex(SchemaNode& node, std::string_view keyword) {
  const std::string* text = node.ReadString(keyword);
  if (text == nullptr) return std::nullopt;
  const std::optional<std::string> pattern = keyword == "format" ? PatternOfFormat(*text) : *text;
  if (!pattern) {
    node.Refuse(keyword, "is not a format that can be enforced");
    return std::nullopt;
  }
  Result<RegexNode> regex = ParseRegex(*pattern);
  if (regex) return std::move(*regex);
  node.Refuse(keyword, "cannot be enforced: it " + regex.error().message);
  return std::nullopt;
}

}  // namespace

GbnfTerm AnyStringRule(Gbnf& gbnf) { return StringOfLength(gbnf, {}); }

GbnfTerm StringRule(SchemaNode& node, Gbnf& gbnf, WorkBudget& budget) {
  const SchemaNode::Counts length = node.ReadCounts("minLength", "maxLength");
  std::optional<Automaton> text;
  std::string_view blamed;
  for (const std::string_view keyword : {"format", "pattern"}) {
    const std::optional<RegexNode> regex = ReadRegex(node, keyword);
    if (!regex) continue;
    if (blamed.empty()) text = TextOfLength(length.min, length.max, budget);
    text = Intersect(text, TextMatching(*regex, budget), budget);
    blamed = keyword;
  }
  if (blamed.empty() || !CheckAutomaton(text, node, blamed)) return StringOfLength(gbnf, length);
  return Quoted(gbnf.Accepted(*text));
}

GbnfTerm NumberRule(SchemaNode& node, bool integer, Gbnf& gbnf, WorkBudget& budget) {
  NumberLimits limits{.integer = integer};
  std::string_view blamed;
  for (const std::string_view keyword :
       {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}) {
    std::optional<std::string> decimal = node.ReadDecimal(keyword);
    if (!decimal) continue;
    limits.bounds.push_back({.decimal = std::move(*decimal),
                             .is_upper = keyword.ends_with("aximum"),
                             .exclusive = keyword.starts_with("exclusive")});
    blamed = keyword;
  }
  if (std::optional<std::string> step = node.ReadDecimal("multipleOf")) {
    if (step->starts_with('-') || step == "0") {
      node.Refuse("multipleOf", "must be above 0", ErrorCode::kInvalidArgument);
    } else {
      limits.multiple_of = std::move(step);
      blamed = "multipleOf";
    }
  }
  if (!blamed.empty()) {
    const std::optional<Automaton> number = NumberWithin(limits, budget);
    if (CheckAutomaton(number, node, blamed)) return gbnf.Accepted(*number);
  }
  const std::string whole = gbnf.Rule(R"("-"? ("0" | [1-9] [0-9]{0,17}))");
  if (integer) return {whole, 3};
  return {gbnf.Rule(whole + R"( ("." [0-9]{1,17})? ([eE] [-+]? [0-9]{1,2})?)"), 4};
}

}  // namespace kvkeep
