#include "server/grammar/scalar_rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/grammar/regex.h"

namespace kvkeep {
namespace {

constexpr int32_t kMaxIntegerDigits = 18;
constexpr int32_t kMaxDigitsWithFraction = 15;

struct NumberBound {
  std::string decimal;  // With no exponent, like all the numbers here.
  bool is_upper = false;
  bool exclusive = false;
};

struct NumberLimits {
  bool integer = false;
  std::vector<NumberBound> bounds;
  std::optional<std::string> multiple_of;  // Above 0.
};

struct Decimal {
  bool negative = false;
  std::string_view whole;
  std::string_view fraction;  // With no final zeros.
};

Decimal SplitDecimal(std::string_view text) {
  Decimal number{.negative = text.starts_with('-')};
  text.remove_prefix(number.negative ? 1 : 0);
  number.whole = text.substr(0, text.find('.'));
  text.remove_prefix(std::min(number.whole.size() + 1, text.size()));
  number.fraction = text.substr(0, text.find_last_not_of('0') + 1);
  if (number.whole == "0" && number.fraction.empty()) number.negative = false;
  return number;
}

int32_t SignOf(int64_t value) { return static_cast<int32_t>(std::clamp<int64_t>(value, -1, 1)); }

// The automata below take any mix of these, and leave a number's form to NumberForm.
void ForEachDigit(const std::function<void(CharRange, int32_t digit)>& visit) {
  for (char32_t digit = '0'; digit <= '9'; ++digit) visit({digit, digit}, digit - '0');
}

// Never a negative zero.
std::optional<Automaton> NumberForm(bool integer, WorkBudget& budget) {
  const char* pattern =
      integer ? R"(^(0|-?[1-9]\d*)$)" : R"(^((0|-?[1-9]\d*)(\.\d+)?|-0\.0*[1-9]\d*)$)";
  return TextMatching(pattern, budget).value();
}

std::optional<Automaton> FewDigits(WorkBudget& budget) {
  const auto expand = [](const StateKey& key, const AddEdge& add) {
    const int32_t digits = key[0];
    const int32_t in_fraction = key[1];
    add({'-', '-'}, key);
    add({'.', '.'}, {digits, 1});
    if (digits < (in_fraction != 0 ? kMaxDigitsWithFraction : kMaxIntegerDigits)) {
      add({'0', '9'}, {digits + 1, in_fraction});
    }
    return true;
  };
  return Explore({0, 0}, expand, budget);
}

// A state is the sign, whether the point has come, the digits since then (or since the start), and
// how those compare with the bound's.
std::optional<Automaton> WithinBound(const NumberBound& bound, WorkBudget& budget) {
  const Decimal limit = SplitDecimal(bound.decimal);
  const auto expand = [&](const StateKey& key, const AddEdge& add) {
    const int32_t sign = key[0];
    const bool in_fraction = key[1] != 0;
    const int32_t digits = key[2];
    const int32_t order = key[3];
    const std::string_view theirs = in_fraction ? limit.fraction : limit.whole;
    const auto size = static_cast<int32_t>(theirs.size());
    // Of two whole parts the longer is the larger, whatever their digits.
    const int32_t so_far = in_fraction || digits == size ? order : SignOf(digits - size);
    add({'-', '-'}, {-1, 0, 0, 0});
    add({'.', '.'}, {sign, 1, 0, so_far});
    ForEachDigit([&](CharRange range, int32_t digit) {
      const int32_t other = digits < size ? theirs[digits] - '0' : 0;
      add(range,
          {sign, key[1], std::min(digits, size) + 1, order != 0 ? order : SignOf(digit - other)});
    });
    const bool limit_has_more = in_fraction ? digits < size : !limit.fraction.empty();
    const int32_t magnitude = so_far == 0 && limit_has_more ? -1 : so_far;
    const int32_t value = (sign < 0) == limit.negative ? sign * magnitude : sign;
    return value == 0 ? !bound.exclusive : (value < 0) == bound.is_upper;
  };
  return Explore({1, 0, 0, 0}, expand, budget);
}

// A state is the remainder of the digits so far, and how many follow the point (-1 before it).
std::optional<Automaton> MultipleOf(std::string_view decimal, WorkBudget& budget) {
  const Decimal step = SplitDecimal(decimal);
  const std::string digits = std::string(step.whole) + std::string(step.fraction);
  int32_t divisor = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), divisor);
  if (divisor <= 0) return std::nullopt;
  const auto scale = static_cast<int32_t>(step.fraction.size());
  const auto expand = [&](const StateKey& key, const AddEdge& add) {
    int64_t remainder = key[0];
    const int32_t decimals = key[1];
    add({'-', '-'}, key);
    if (scale > 0) add({'.', '.'}, {key[0], 0});
    ForEachDigit([&](CharRange range, int32_t digit) {
      const auto next = static_cast<int32_t>((remainder * 10 + digit) % divisor);
      if (decimals < scale) add(range, {next, decimals < 0 ? decimals : decimals + 1});
    });
    for (int32_t i = std::max(decimals, 0); i < scale; ++i) remainder = remainder * 10 % divisor;
    return remainder == 0;
  };
  return Explore({0, -1}, expand, budget);
}

// Leaves out numbers with more digits than a 64-bit reader keeps, which it might round past a
// bound.
std::optional<Automaton> NumberWithin(const NumberLimits& limits, WorkBudget& budget) {
  std::optional<Automaton> number = NumberForm(limits.integer, budget);
  for (const NumberBound& bound : limits.bounds) {
    number = Intersect(number, WithinBound(bound, budget), budget);
  }
  // Counting digits as well as remainders would multiply the states, and a multiple has no more
  // decimals than its step.
  return Intersect(number,
                   limits.multiple_of ? MultipleOf(*limits.multiple_of, budget) : FewDigits(budget),
                   budget);
}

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

std::optional<std::string> ReadPattern(SchemaNode& node, std::string_view keyword) {
  const std::string* text = node.ReadString(keyword);
  if (text == nullptr) return std::nullopt;
  std::optional<std::string> pattern = keyword == "format" ? PatternOfFormat(*text) : *text;
  if (!pattern) node.Refuse(keyword, "is not a format that can be enforced");
  return pattern;
}

}  // namespace

GbnfTerm AnyStringRule(Gbnf& gbnf) { return StringOfLength(gbnf, {}); }

GbnfTerm StringRule(SchemaNode& node, Gbnf& gbnf, WorkBudget& budget) {
  const SchemaNode::Counts length = node.ReadCounts("minLength", "maxLength");
  std::optional<Automaton> text;
  std::string_view blamed;
  for (const std::string_view keyword : {"format", "pattern"}) {
    const std::optional<std::string> pattern = ReadPattern(node, keyword);
    if (!pattern) continue;
    const Result<std::optional<Automaton>> matching = TextMatching(*pattern, budget);
    if (!matching) {
      node.Refuse(keyword, "cannot be enforced: it " + matching.error().message);
      continue;
    }
    if (blamed.empty()) text = TextOfLength(length.min, length.max, budget);
    text = Intersect(text, *matching, budget);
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
  // Digits are counted, so that a model cannot go on with one number for ever.
  const std::string whole = gbnf.Rule(R"("-"? ("0" | [1-9] [0-9]{0,17}))");
  if (integer) return {whole, 3};
  return {gbnf.Rule(whole + R"( ("." [0-9]{1,17})? ([eE] [-+]? [0-9]{1,2})?)"), 4};
}

}  // namespace kvkeep
