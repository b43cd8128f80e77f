#include "server/grammar/gbnf_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <map>
#include <utility>

#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr int32_t kMaxGbnfGroupDepth = 32;
constexpr size_t kMaxGbnfRules = kRuleCalls.last - kRuleCalls.first + 1;

RegexNode NoneOf(CharSet unwanted) {
  unwanted.push_back(kRuleCalls);
  return {.kind = RegexNode::Kind::kCharacter,
          .characters = Complement(Normalize(std::move(unwanted)))};
}

RegexNode AnyOf(CharSet wanted) { return NoneOf(Complement(Normalize(std::move(wanted)))); }

// A rule goes on until the next begins. After a fault there is no more input, so every loop ends.
class GbnfReader {
 public:
  explicit GbnfReader(std::string_view text) : text_(text), rest_(text) { IndexOf("root"); }

  Result<std::vector<GrammarRule>> Read() {
    for (SkipSpace(); !rest_.empty();) {
      if (!AtRule()) Expect("a rule, as in 'name ::= ...'");
      const size_t index = IndexOf(TakeName());
      if (defined_[index]) Expect("a rule that is not defined yet");
      defined_[index] = true;
      Accept("::=");
      RegexNode body = Alternatives(0);
      rules_[index].body = std::move(body);
    }
    const auto missing = std::ranges::find(defined_, false);
    if (problem_.empty() && missing != defined_.end()) {
      problem_ = fmt::format("lacks the rule '{:.64}'", rules_[missing - defined_.begin()].name);
    }
    if (!problem_.empty()) return Fail(ErrorCode::kInvalidArgument, problem_);
    return std::move(rules_);
  }

 private:
  using enum RegexNode::Kind;

  RegexNode Alternatives(int32_t depth) {
    if (depth > kMaxGbnfGroupDepth)
      Expect(fmt::format("at most {} levels of groups", kMaxGbnfGroupDepth));
    RegexNode choice{.kind = kChoice, .parts = {{}}};
    while (!rest_.empty() && rest_[0] != ')' && !AtRule()) {
      if (Accept("|")) {
        choice.parts.emplace_back();
      } else {
        choice.parts.back().parts.push_back(Repeated(Item(depth)));
      }
    }
    return choice;
  }

  RegexNode Item(int32_t depth) {
    if (Accept(".")) return NoneOf({});
    if (rest_[0] == '"') return Literal();
    if (rest_[0] == '[') return Class();
    if (Accept("(")) {
      RegexNode group = Alternatives(depth + 1);
      if (!Accept(")")) Expect("')'");
      return group;
    }
    const std::string_view name = TakeName();
    if (name.empty()) Expect("a string, a class, a group or a rule's name");
    return CallOf(IndexOf(name));
  }

  RegexNode Repeated(RegexNode item) {
    RegexNode repeat{.kind = kRepeat};
    if (Accept("{")) {
      const std::optional<int32_t> least = TakeCount();
      repeat.min = least.value_or(0);
      repeat.max = Accept(",") ? TakeCount() : least.value_or(-1);
      if (repeat.max.value_or(repeat.min) < repeat.min || !Accept("}"))
        Expect("counts, as in {1,9}");
    } else if (Accept("?")) {
      repeat.max = 1;
    } else if (Accept("+")) {
      repeat.min = 1;
    } else if (!Accept("*")) {
      return item;
    }
    repeat.parts.push_back(std::move(item));
    return repeat;
  }

  RegexNode Literal() {
    RegexNode sequence;
    for (rest_.remove_prefix(1); !rest_.empty() && rest_[0] != '"';) {
      const char32_t character = Character();
      sequence.parts.push_back(AnyOf({{character, character}}));
    }
    if (!Accept("\"")) Expect("the end of a string");
    return sequence;
  }

  RegexNode Class() {
    const bool negated = rest_.starts_with("[^");
    CharSet ranges;
    for (rest_.remove_prefix(negated ? 2 : 1); !rest_.empty() && rest_[0] != ']';) {
      const char32_t first = Character();
      const bool is_range = rest_.starts_with('-') && !rest_.starts_with("-]");
      if (is_range) rest_.remove_prefix(1);
      ranges.push_back({first, is_range ? Character() : first});
      if (ranges.back().last < first) Expect("a range that rises");
    }
    if (!Accept("]")) Expect("']'");
    return negated ? NoneOf(std::move(ranges)) : AnyOf(std::move(ranges));
  }

  char32_t Character() {
    const auto take = [this] { return rest_.empty() ? char32_t{0} : TakeCharacter(rest_); };
    if (const char32_t plain = take(); plain != '\\') return plain;
    const char32_t letter = take();
    if (letter >= 0x80 || std::isalnum(static_cast<int>(letter)) == 0) return letter;
    if (const size_t at = std::u32string_view(U"btnvfr").find(letter);
        at != std::u32string_view::npos) {
      return static_cast<char32_t>('\b' + at);
    }
    const size_t kind = std::u32string_view(U"xuU").find(letter);
    const size_t length = kind == std::u32string_view::npos ? 0 : size_t{2} << kind;
    const std::string_view digits = rest_.substr(0, length);
    uint32_t code = kLastCharacter + 1;
    const char* end = std::from_chars(digits.begin(), digits.end(), code, 16).ptr;
    rest_.remove_prefix(digits.size());
    if (code <= kLastCharacter && end == digits.end()) return code;
    Expect("a known escape");
    return 0;
  }

  std::optional<int32_t> TakeCount() {
    int32_t count = -1;
    const char* end = std::from_chars(rest_.begin(), rest_.end(), count).ptr;
    if (count < 0) return std::nullopt;
    Accept({rest_.begin(), end});
    return count;
  }

  std::string_view TakeName() {
    const auto in_name = [](unsigned char byte) {
      return std::isalnum(byte) != 0 || byte == '-' || byte == '_';
    };
    const std::string_view name(rest_.begin(), std::ranges::find_if_not(rest_, in_name));
    Accept(name);
    return name;
  }

  bool AtRule() {
    const std::string_view before = rest_;
    const bool found = !TakeName().empty() && rest_.starts_with("::=");
    rest_ = before;
    return found;
  }

  // And the space after it.
  bool Accept(std::string_view mark) {
    if (!rest_.starts_with(mark)) return false;
    rest_.remove_prefix(mark.size());
    SkipSpace();
    return true;
  }

  void SkipSpace() {
    while (!rest_.empty() &&
           std::string_view(" \t\r\n#").find(rest_[0]) != std::string_view::npos) {
      rest_.remove_prefix(rest_[0] == '#' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
  }

  size_t IndexOf(std::string_view name) {
    if (const auto known = indices_.find(name); known != indices_.end()) return known->second;
    if (rules_.size() == kMaxGbnfRules) {
      Expect(fmt::format("at most {} rules", kMaxGbnfRules));
      return 0;
    }
    rules_.push_back({std::string(name)});
    defined_.push_back(false);
    return indices_[name] = rules_.size() - 1;
  }

  void Expect(std::string_view what) {
    if (problem_.empty()) {
      const std::string_view read = text_.substr(0, text_.size() - rest_.size());
      problem_ = fmt::format("must be GBNF, and have {} in line {}", what,
                             1 + std::ranges::count(read, '\n'));
    }
    rest_ = {};
  }

  const std::string_view text_;
  std::string_view rest_;
  std::vector<GrammarRule> rules_;
  std::vector<bool> defined_;  // [rule]
  std::map<std::string_view, size_t> indices_;
  std::string problem_;
};

}  // namespace

RegexNode CallOf(size_t rule) {
  const auto call = static_cast<char32_t>(kRuleCalls.first + rule);
  return {.kind = RegexNode::Kind::kCharacter, .characters = {{call, call}}};
}

std::optional<size_t> RuleCalledBy(const RegexNode& node) {
  if (node.characters.empty()) return std::nullopt;
  const char32_t first = node.characters.front().first;
  if (first < kRuleCalls.first || first > kRuleCalls.last) return std::nullopt;
  return first - kRuleCalls.first;
}

Result<std::vector<GrammarRule>> ReadGbnf(std::string_view text) { return GbnfReader(text).Read(); }

}  // namespace kvkeep
