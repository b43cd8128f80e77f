#include "server/grammar/regex_syntax.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <string>
#include <utility>

#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxPatternBytes = 4096;
constexpr int32_t kMaxGroupDepth = 32;

CharSet Only(char32_t character) { return {{character, character}}; }

bool IsOneCharacter(const CharSet& set) { return set.size() == 1 && set[0].first == set[0].last; }

std::optional<CharSet> NamedClass(char32_t letter) {
  if (letter == 'd') return CharSet{{'0', '9'}};
  if (letter == 'w') return CharSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  if (letter == 's') {
    return CharSet{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
                   {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                   {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
  }
  if (letter != 'D' && letter != 'W' && letter != 'S') return std::nullopt;
  return Complement(*NamedClass(letter - 'A' + 'a'));
}

class RegexParser {
 public:
  explicit RegexParser(std::string_view pattern) : rest_(pattern) {}

  Result<RegexNode> Parse() {
    RegexNode root = Choice(0);
    if (!rest_.empty()) Refuse("has a ')' with no '('");
    if (problem_.empty()) return root;
    return Fail(ErrorCode::kUnsupported, problem_);
  }

 private:
  using enum RegexNode::Kind;

  RegexNode Choice(int32_t depth) {
    RegexNode choice{.kind = kChoice};
    do {
      RegexNode& sequence = choice.parts.emplace_back();
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
        sequence.parts.push_back(Quantified(Atom(depth)));
      }
    } while (Skip("|"));
    return choice;
  }

  RegexNode Atom(int32_t depth) {
    if (Skip("^")) return {.kind = kStart};
    if (Skip("$")) return {.kind = kEnd};
    if (Skip("(")) return Group(depth + 1);
    RegexNode atom{.kind = kCharacter};
    if (Skip("*") || Skip("+") || Skip("?")) {
      Refuse("has a quantifier with nothing to repeat");
    } else if (Skip(".")) {
      atom.characters = Complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}});
    } else {
      atom.characters = Skip("[") ? Class() : Member();
    }
    return atom;
  }

  RegexNode Group(int32_t depth) {
    if (depth > kMaxGroupDepth) {
      Refuse(fmt::format("has groups deeper than the limit of {}", kMaxGroupDepth));
      return {};
    }
    if (Skip("?=") || Skip("?!") || Skip("?<=") || Skip("?<!")) Refuse("has a lookaround");
    if (Skip("?<") || Skip("?P<")) {
      while (!rest_.empty() && Take() != '>') continue;
    } else if (Skip("?") && !Skip(":")) {
      Refuse("has inline flags");
    }
    RegexNode group = Choice(depth);
    if (!Skip(")")) Refuse("has a '(' with no ')'");
    return group;
  }

  RegexNode Quantified(RegexNode atom) {
    RegexNode repeat{.kind = kRepeat};
    if (Skip("+")) {
      repeat.min = 1;
    } else if (Skip("?")) {
      repeat.max = 1;
    } else if (!Skip("*") && !Counts(repeat)) {
      return atom;
    }
    Skip("?");  // Laziness changes where a match ends, but not whether there is one.
    repeat.parts.push_back(std::move(atom));
    return repeat;
  }

  // A brace that no digit follows is a plain character.
  bool Counts(RegexNode& repeat) {
    if (rest_.size() < 2 || rest_[0] != '{' || rest_[1] < '0' || rest_[1] > '9') return false;
    Take();
    const std::optional<int32_t> min = Number(SIZE_MAX, 10);
    repeat.min = min.value_or(0);
    repeat.max = Skip(",") ? Number(SIZE_MAX, 10) : min;
    if (!min || !Skip("}") || repeat.max.value_or(*min) < *min) Refuse("has a bad count in braces");
    return true;
  }

  CharSet Class() {
    const bool negated = Skip("^");
    CharSet ranges;
    while (!rest_.empty() && rest_[0] != ']') {
      CharSet member = Member();
      if (IsOneCharacter(member) && !rest_.starts_with("-]") && Skip("-")) {
        const CharSet last = Member();
        if (IsOneCharacter(last) && last[0].last >= member[0].first) {
          member[0].last = last[0].last;
        } else {
          Refuse("has a bad range of characters");
        }
      }
      ranges.insert(ranges.end(), member.begin(), member.end());
    }
    if (!Skip("]")) Refuse("has a '[' with no ']'");
    return negated ? Complement(Normalize(ranges)) : Normalize(ranges);
  }

  // A character, or an escape.
  CharSet Member() {
    if (!Skip("\\")) return Only(Take());
    if (rest_.empty()) Refuse("ends in a backslash");
    const char32_t letter = Take();
    if (const std::optional<CharSet> named = NamedClass(letter)) return *named;
    if (letter == 'x' || letter == 'u') return Only(Hexadecimal(letter == 'x' ? 2 : 4));
    const size_t control = std::u32string_view(U"tnvfr").find(letter);
    if (control != std::u32string_view::npos) return Only('\t' + control);
    if (letter < 0x80 && std::isalnum(static_cast<int>(letter)) != 0) {
      Refuse(fmt::format("has the escape \\{}", static_cast<char>(letter)));
    }
    return Only(letter);
  }

  char32_t Hexadecimal(size_t digits) {
    const size_t before = rest_.size();
    const std::optional<int32_t> value = Number(digits, 16);
    if (before - rest_.size() != digits) Refuse("has a bad hexadecimal escape");
    return value.value_or(0);
  }

  std::optional<int32_t> Number(size_t max_digits, int base) {
    const std::string_view text = rest_.substr(0, max_digits);
    uint32_t value = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base);
    if (error != std::errc() || value > INT32_MAX) return std::nullopt;
    rest_.remove_prefix(end - text.begin());
    return value;
  }

  bool Skip(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t Take() { return rest_.empty() ? 0 : TakeCharacter(rest_); }

  // Also ends the parse.
  void Refuse(std::string problem) {
    if (problem_.empty()) problem_ = std::move(problem);
    rest_ = {};
  }

  std::string_view rest_;
  std::string problem_;
};

}  // namespace

Result<RegexNode> ParseRegex(std::string_view pattern) {
  if (pattern.size() <= kMaxPatternBytes) return RegexParser(pattern).Parse();
  return Fail(ErrorCode::kUnsupported,
              fmt::format("is over the limit of {} bytes", kMaxPatternBytes));
}

}  // namespace kvkeep
