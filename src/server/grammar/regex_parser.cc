#include "server/grammar/regex_parser.h"

#include <fmt/format.h>
#include <unicode/uniset.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <string>
#include <utility>

#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr int32_t kMaxGroupDepth = 32;
constexpr int32_t kMaxUnicodeClasses = 32;

CharSet RangesOf(const icu::UnicodeSet& set) {
  CharSet ranges;
  for (int32_t i = 0; i < set.getRangeCount(); ++i) {
    ranges.push_back(
        {static_cast<char32_t>(set.getRangeStart(i)), static_cast<char32_t>(set.getRangeEnd(i))});
  }
  return ranges;
}

// Other letters keep their case, which leaves out some matches.
CharSet WithBothCases(CharSet set) {
  const CharSet given = set;
  for (char32_t lower = 'a'; lower <= 'z'; ++lower) {
    const char32_t upper = lower - 'a' + 'A';
    if (Contains(given, lower) || Contains(given, upper)) {
      set.insert(set.end(), {{lower, lower}, {upper, upper}});
    }
  }
  return Normalize(std::move(set));
}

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

// Recursive descent. The first fault empties the input, so no caller needs to check for one.
class RegexParser {
 public:
  explicit RegexParser(std::string_view pattern) : rest_(pattern) {}

  Result<RegexNode> Parse() {
    ignores_case_ = Skip("(?i)");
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
    if (Skip("^") || Skip("\\A")) return {.kind = kStart};
    if (Skip("$") || Skip("\\z") || Skip("\\Z")) return {.kind = kEnd};
    if (Skip("(")) return Group(depth + 1);
    RegexNode atom{.kind = kCharacter};
    if (Skip("*") || Skip("+") || Skip("?") || Counts(atom)) {
      Refuse("has a quantifier with nothing to repeat");
    } else if (Skip(".")) {
      atom.characters = Complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}});
    } else {
      atom.characters = Skip("[") ? Class() : Cased(Member());
    }
    return atom;
  }

  RegexNode Group(int32_t depth) {
    if (depth > kMaxGroupDepth) {
      Refuse(fmt::format("has groups deeper than the limit of {}", kMaxGroupDepth));
      return {};
    }
    if (Skip("?<=") || Skip("?<!")) Refuse("has a lookbehind");
    if (const bool positive = Skip("?="); positive || Skip("?!")) {
      RegexNode ahead{.kind = positive ? kAhead : kNotAhead};
      ahead.parts.push_back(RestOfGroup(depth));
      return ahead;
    }
    if (Skip("?<") || Skip("?P<")) {
      while (!rest_.empty() && Take() != '>') continue;
    } else if (Skip("?") && !Skip(":")) {
      Refuse("has inline flags");
    }
    return RestOfGroup(depth);
  }

  RegexNode RestOfGroup(int32_t depth) {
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

  // A brace that no count follows is a plain character. As in Python, `{,3}` is from 0 to 3.
  bool Counts(RegexNode& repeat) {
    const bool from_zero = rest_.starts_with("{,");
    const size_t at = from_zero ? 2 : 1;
    const bool has_digit = rest_.size() > at && rest_[at] >= '0' && rest_[at] <= '9';
    if (!(has_digit || rest_.starts_with("{,}")) || !Skip("{")) return false;
    const std::optional<int32_t> min = from_zero ? 0 : Number(SIZE_MAX, 10);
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
    ranges = Cased(Normalize(std::move(ranges)));
    return negated ? Complement(ranges) : ranges;
  }

  CharSet Cased(const CharSet& set) const { return ignores_case_ ? WithBothCases(set) : set; }

  // What follows `\p`: a letter, or a property in braces.
  CharSet UnicodeClass() {
    const bool braced = Skip("{");
    const std::string_view name = rest_.substr(0, braced ? rest_.find('}') : 1);
    rest_.remove_prefix(name.size());
    const auto is_plain = [](unsigned char byte) {
      return std::isalnum(byte) != 0 || byte == '_' || byte == '=';
    };
    if (++unicode_classes_ > kMaxUnicodeClasses) {
      Refuse(fmt::format("has over {} Unicode classes", kMaxUnicodeClasses));
      return {};
    }
    // To look a character up by its name, ICU would read every name.
    const size_t equals = name.find('=');
    const std::string_view key = equals == std::string_view::npos ? "gc" : name.substr(0, equals);
    const bool is_known = key == "gc" || key == "General_Category" || key == "sc" ||
                          key == "Script" || key == "scx" || key == "Script_Extensions";
    if (is_known && std::ranges::all_of(name, is_plain) && (!braced || Skip("}"))) {
      UErrorCode status = U_ZERO_ERROR;
      const icu::UnicodeSet set(icu::UnicodeString::fromUTF8(fmt::format("\\p{{{}}}", name)),
                                status);
      if (U_SUCCESS(status) != 0) return RangesOf(set);
    }
    Refuse("has an unknown Unicode class");
    return {};
  }

  // A character, or an escape.
  CharSet Member() {
    if (!Skip("\\")) return Only(Take());
    if (rest_.empty()) Refuse("ends in a backslash");
    const char32_t letter = Take();
    if (const std::optional<CharSet> named = NamedClass(letter)) return *named;
    if (letter == 'p') return UnicodeClass();
    if (letter == 'P') return Complement(UnicodeClass());
    if (letter == '0') return Only(0);
    if (letter == 'x' || letter == 'u') return Only(Hexadecimal(letter == 'x' ? 2 : 4));
    const size_t control = std::u32string_view(U"tnvfr").find(letter);
    if (control != std::u32string_view::npos) return Only('\t' + control);
    if (letter < 0x80 && std::isalnum(static_cast<int>(letter)) != 0) {
      Refuse(fmt::format("has the escape \\{}", static_cast<char>(letter)));
    }
    return Only(letter);
  }

  char32_t Hexadecimal(size_t digits) {
    const bool braced = Skip("{");
    const size_t before = rest_.size();
    const std::optional<int32_t> value = Number(braced ? 6 : digits, 16);
    const bool is_whole = braced ? Skip("}") : before - rest_.size() == digits;
    if (value && is_whole && static_cast<char32_t>(*value) <= kLastCharacter) return *value;
    Refuse("has a bad hexadecimal escape");
    return 0;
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
  bool ignores_case_ = false;
  int32_t unicode_classes_ = 0;
};

}  // namespace

Result<RegexNode> ParseRegex(std::string_view pattern) { return RegexParser(pattern).Parse(); }

}  // namespace kvkeep
