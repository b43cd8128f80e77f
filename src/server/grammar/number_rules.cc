#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/grammar/regex.h"
#include "server/grammar/scalar_rules.h"

namespace kvkeep {
namespace {

constexpr int32_t kMaxIntegerDigits = 18;
constexpr int32_t kMaxDigitsWithFraction = 15;
constexpr double kLargestExactInteger = 0x1p52;
constexpr int32_t kMaxRemainders = 4096;
constexpr size_t kMaxStatesOfMultiple = 2560;  // More would fill much of a request's grammar.
constexpr double kLargestSmallStep = 64;
constexpr int64_t kMultiplesEachWay = 1024;

struct NumberBound {
  std::string decimal;  // With no exponent, like all the numbers here.
  bool is_upper = false;
  bool exclusive = false;
};

struct NumberLimits {
  bool integer = false;
  std::vector<NumberBound> bounds;
  std::vector<std::string> steps;                         // Above 0.
  std::string key;                                        // Tells these limits from all others.
  std::pair<const SchemaNode*, std::string_view> blamed;  // The last keyword.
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

// A state is the remainder of ten times the digits so far, how many follow the point (-1 before
// it), and whether they make a multiple.
std::optional<Automaton> MultipleOf(std::string_view decimal, WorkBudget& budget) {
  const Decimal step = SplitDecimal(decimal);
  const std::string digits = std::string(step.whole) + std::string(step.fraction);
  int32_t divisor = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), divisor);
  if (divisor <= 0 || divisor / std::gcd(divisor, 10) > kMaxRemainders) return std::nullopt;
  const auto scale = static_cast<int32_t>(step.fraction.size());
  const auto expand = [&](const StateKey& key, const AddEdge& add) {
    add({'-', '-'}, key);
    if (scale > 0) add({'.', '.'}, {key[0], 0, key[2]});
    const int32_t decimals = key[1] < 0 ? key[1] : key[1] + 1;
    ForEachDigit([&](CharRange range, int32_t digit) {
      if (decimals > scale || !budget.Spend(scale)) return;
      int64_t remainder = (int64_t{key[0]} + digit) % divisor;
      const auto next = static_cast<int32_t>(remainder * 10 % divisor);
      for (int32_t i = std::max(decimals, 0); i < scale; ++i) remainder = remainder * 10 % divisor;
      add(range, {next, decimals, remainder == 0 ? 1 : 0});
    });
    return key[2] != 0;
  };
  return Explore({0, -1, 1}, expand, budget);
}

// Leaves out numbers with more digits than a 64-bit reader keeps, which it might round past a
// bound.
std::optional<Automaton> NumberWithin(const NumberLimits& limits, WorkBudget& budget) {
  std::optional<Automaton> number = NumberForm(limits.integer, budget);
  for (const NumberBound& bound : limits.bounds) {
    number = Intersect(number, WithinBound(bound, budget), budget);
  }
  for (const std::string& step : limits.steps) {
    number = Intersect(number, MultipleOf(step, budget), budget);
  }
  // Counting digits as well as remainders would multiply the states, and a multiple has no more
  // decimals than its step.
  return limits.steps.empty() ? Intersect(number, FewDigits(budget), budget) : number;
}

// For a large whole step, the multiples that are nearest to 0. Nothing for any other step.
std::optional<std::map<std::string, std::string>> NearestMultiples(const NumberLimits& limits) {
  const auto number = [](const std::string& decimal) { return Json::parse(decimal).get<double>(); };
  if (limits.steps.size() != 1) return std::nullopt;
  const double step = number(limits.steps[0]);
  if (step != std::trunc(step) || step > kLargestExactInteger || step <= kLargestSmallStep) {
    return std::nullopt;
  }
  // In steps.
  double last = std::floor(kLargestExactInteger / step);
  double first = -last;
  for (const auto& [decimal, is_upper, exclusive] : limits.bounds) {
    const double bound = number(decimal);
    if (is_upper) {
      last = std::min(last, std::floor((exclusive ? std::ceil(bound) - 1 : bound) / step));
    } else {
      first = std::max(first, std::ceil((exclusive ? std::floor(bound) + 1 : bound) / step));
    }
  }
  std::map<std::string, std::string> texts;
  if (first > last) return texts;
  const auto nearest = static_cast<int64_t>(std::clamp(0.0, first, last));
  const int64_t end = std::min(static_cast<int64_t>(last), nearest + kMultiplesEachWay);
  for (int64_t i = std::max(static_cast<int64_t>(first), nearest - kMultiplesEachWay); i <= end;
       ++i) {
    texts.try_emplace(std::to_string(i * static_cast<int64_t>(step)));
  }
  return texts;
}

void ReadNumberLimits(const SchemaNode& node, NumberLimits& limits) {
  const auto note = [&](std::string_view keyword, const std::string& decimal) {
    limits.blamed = {&node, keyword};
    limits.key += fmt::format(" {} {}", keyword, decimal);
  };
  for (const auto& [keyword, is_upper, is_exclusive] : kBoundKeywords) {
    const Json* value = node.Read(keyword);
    if (value == nullptr || (is_exclusive && value->is_boolean())) continue;
    std::optional<std::string> decimal = node.ReadDecimal(keyword);
    if (!decimal) continue;
    const bool exclusive = is_exclusive || HasExclusiveFlag(node.schema(), is_upper);
    note(keyword, *decimal + (exclusive ? "!" : ""));
    limits.bounds.push_back({std::move(*decimal), is_upper, exclusive});
  }
  std::optional<std::string> step = node.ReadDecimal("multipleOf");
  if (!step) return;
  if (step->starts_with('-') || step == "0") {
    return node.Refuse("multipleOf", "must be above 0", ErrorCode::kInvalidArgument);
  }
  note("multipleOf", *step);
  limits.steps.push_back(std::move(*step));
}

// Digits are counted, so that a model cannot go on with one number for ever.
GbnfTerm AnyNumberRule(bool integer, Gbnf& gbnf) {
  const std::string whole = gbnf.Rule(R"("-"? ("0" | [1-9] [0-9]{0,17}))");
  if (integer) return {whole, 3};
  return {gbnf.Rule(whole + R"( ("." [0-9]{1,17})? ([eE] [-+]? [0-9]{1,2})?)"), 4};
}

}  // namespace

bool HasExclusiveFlag(const Json& schema, bool is_upper) {
  const auto flag = schema.find(is_upper ? "exclusiveMaximum" : "exclusiveMinimum");
  return flag != schema.end() && *flag == true;
}

std::optional<GbnfTerm> NumberRule(const SchemaNodes& nodes, bool integer, Gbnf& gbnf,
                                   WorkBudget& budget) {
  NumberLimits limits{.integer = integer, .key = integer ? "#integer" : "#number"};
  for (const SchemaNode& node : nodes) ReadNumberLimits(node, limits);
  const auto [node, keyword] = limits.blamed;
  if (node == nullptr) return AnyNumberRule(integer, gbnf);
  if (const GbnfTerm* known = gbnf.Recall(limits.key)) return *known;
  bool is_empty = false;
  const bool has_budget = budget.Spend(1);
  const std::optional<Automaton> number = NumberWithin(limits, budget);
  if (number && (limits.steps.empty() || number->states.size() <= kMaxStatesOfMultiple)) {
    is_empty = number->states.empty();
    if (!is_empty) return gbnf.Remember(limits.key, gbnf.Accepted(*number));
  } else if (const auto multiples = has_budget ? NearestMultiples(limits) : std::nullopt) {
    budget.Spend(64 * std::ssize(*multiples));
    is_empty = multiples->empty();
    if (!is_empty) return gbnf.Remember(limits.key, gbnf.OneOf(*multiples));
  } else if (number) {
    return gbnf.Remember(limits.key, gbnf.Accepted(*number));
  }
  if (is_empty && nodes.size() > 1) return std::nullopt;
  if (is_empty) {
    node->Refuse(keyword, "leaves no value that can be generated", ErrorCode::kInvalidArgument);
  } else {
    node->Refuse(keyword, "is too complex to enforce");
  }
  return AnyNumberRule(integer, gbnf);
}

}  // namespace kvkeep
