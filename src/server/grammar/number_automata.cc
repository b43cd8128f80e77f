#include "server/grammar/number_automata.h"

#include <algorithm>
#include <charconv>
#include <string_view>

#include "server/grammar/text_automata.h"

namespace kvkeep {
namespace {

constexpr int32_t kMaxIntegerDigits = 18;
constexpr int32_t kMaxDigitsWithFraction = 15;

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
  return TextMatching(
      ParseRegex(integer ? R"(^(0|-?[1-9]\d*)$)" : R"(^((0|-?[1-9]\d*)(\.\d+)?|-0\.0*[1-9]\d*)$)")
          .value(),
      budget);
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
    const int32_t places = key[1];
    add({'-', '-'}, key);
    if (scale > 0) add({'.', '.'}, {key[0], 0});
    ForEachDigit([&](CharRange range, int32_t digit) {
      const auto next = static_cast<int32_t>((remainder * 10 + digit) % divisor);
      if (places < scale) add(range, {next, places < 0 ? places : places + 1});
    });
    for (int32_t i = std::max(places, 0); i < scale; ++i) remainder = remainder * 10 % divisor;
    return remainder == 0;
  };
  return Explore({0, -1}, expand, budget);
}

}  // namespace

std::optional<Automaton> NumberWithin(const NumberLimits& limits, WorkBudget& budget) {
  std::optional<Automaton> number = NumberForm(limits.integer, budget);
  for (const NumberBound& bound : limits.bounds) {
    number = Intersect(number, WithinBound(bound, budget), budget);
  }
  // Counting digits as well as remainders would multiply the states, and a multiple has no more
  // places than its step.
  return Intersect(number,
                   limits.multiple_of ? MultipleOf(*limits.multiple_of, budget) : FewDigits(budget),
                   budget);
}

}  // namespace kvkeep
