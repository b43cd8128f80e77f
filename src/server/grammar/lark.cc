#include "server/grammar/lark.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "lib/base/strings.h"
#include "server/grammar/regex.h"
#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxLarkBytes = 65536;
constexpr int32_t kMaxLarkDepth = 64;

const std::map<std::string_view, std::string_view> kCommonTerminals = {
    {"CNAME", R"([_a-zA-Z]\w*)"},
    {"CR", R"(\r)"},
    {"DECIMAL", R"((?:\d+\.\d*|\.\d+))"},
    {"DIGIT", R"(\d)"},
    {"ESCAPED_STRING", R"("(?:[^"\\\n]|\\.)*")"},
    {"FLOAT", R"((?:\d+[eE][+-]?\d+|(?:\d+\.\d*|\.\d+)(?:[eE][+-]?\d+)?))"},
    {"HEXDIGIT", R"([\da-fA-F])"},
    {"INT", R"(\d+)"},
    {"LCASE_LETTER", "[a-z]"},
    {"LETTER", "[a-zA-Z]"},
    {"LF", R"(\n)"},
    {"NEWLINE", R"((?:\r?\n)+)"},
    {"NUMBER", R"((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)"},
    {"SIGNED_INT", R"([+-]?\d+)"},
    {"SIGNED_NUMBER", R"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)"},
    {"UCASE_LETTER", "[A-Z]"},
    {"WORD", "[a-zA-Z]+"},
    {"WS", R"([ \t\f\r\n]+)"},
    {"WS_INLINE", R"([ \t]+)"}};

bool IsLarkNameByte(char byte) {
  return std::isalnum(static_cast<uint8_t>(byte)) != 0 || byte == '_';
}

// The code of a character at the start of a string's text, which must not end in a lone backslash.
// One that begins no escape stands for itself. Nothing if an escape names no character.
std::optional<char32_t> TakeLarkCharacter(std::string_view& text) {
  if (const char32_t plain = TakeCharacter(text); plain != '\\') return plain;
  if (const size_t at = std::string_view("\\\"nrtf").find(text[0]); at != std::string_view::npos) {
    text.remove_prefix(1);
    return std::u32string_view(U"\\\"\n\r\t\f")[at];
  }
  const size_t kind = std::string_view("xuU").find(text[0]);
  if (kind == std::string_view::npos) return U'\\';
  const size_t length = size_t{2} << kind;
  const std::string_view digits = text.substr(1, length);
  uint32_t code = 0;
  const char* end = std::from_chars(digits.begin(), digits.end(), code, 16).ptr;
  text.remove_prefix(1 + digits.size());
  const bool is_whole = digits.size() == length && end == digits.end();
  if (!is_whole || code > kLastCharacter || Contains({kRuleCalls}, code)) return std::nullopt;
  return code;
}

std::string PatternOfCode(size_t code) { return fmt::format("\\u{{{:x}}}", code); }

bool IsLarkCall(const RegexNode& node) {
  return node.characters.size() == 1 && node.characters[0].first == node.characters[0].last &&
         RuleCalledBy(node);
}

// A class such as [^a] would otherwise call every rule.
void TakeCallsOutOfClasses(RegexNode& node) {
  for (RegexNode& part : node.parts) TakeCallsOutOfClasses(part);
  if (node.kind != RegexNode::Kind::kCharacter || IsLarkCall(node)) return;
  CharSet unwanted = Complement(node.characters);
  unwanted.push_back(kRuleCalls);
  node.characters = Complement(Normalize(std::move(unwanted)));
}

// Writes every rule out as a pattern, but for those that recur, of which it writes a call.
// Nothing is read after the first fault, so no caller needs to check for one.
class LarkReader {
 public:
  struct Rule {
    std::string_view name;
    std::string pattern;
  };

  explicit LarkReader(bool may_recur) : may_recur_(may_recur) {}

  // The first is the whole text's.
  Result<std::vector<Rule>> Read(std::string_view grammar) {
    Words words = Split(grammar);
    while (!words.empty()) {
      const auto end = std::ranges::find(words, "\n");
      Define({words.begin(), end});
      words = {end == words.end() ? end : end + 1, words.end()};
    }
    for (const Words& ignored : ignored_) {
      gap_ += (gap_.empty() ? "" : "|") + Whole(ignored, /*is_terminal=*/true, 0);
      CheckSize(called_bytes_ + gap_.size());
    }
    if (!gap_.empty()) gap_ = fmt::format("(?:{})*", gap_);
    std::string pattern = gap_ + Named("start", 0);
    rules_[0].pattern = std::move(pattern);
    if (may_recur_ && looks_around_) Refuse("has an anchor or a lookahead beside recursive rules");
    if (problem_.empty()) return std::move(rules_);
    return Fail(ErrorCode::kUnsupported, problem_);
  }

 private:
  using Words = std::span<const std::string_view>;

  // More than the text's size, if that ends inside a string or a pattern.
  static size_t FirstWordSize(std::string_view text) {
    if (IsLarkNameByte(text[0]) || text[0] == '%') {
      return std::find_if_not(text.begin() + 1, text.end(), IsLarkNameByte) - text.begin();
    }
    if (text.starts_with("->") || text.starts_with("..")) return 2;
    if (text[0] != '"' && text[0] != '/') return 1;
    size_t size = 1;
    while (size < text.size() && text[size] != text[0]) size += text[size] == '\\' ? 2 : 1;
    ++size;
    const std::string_view flags = text[0] == '"' ? "i" : "imslux";
    return size < text.size() && flags.find(text[size]) != std::string_view::npos ? size + 1 : size;
  }

  // A line break ends a definition, unless a bar begins the next line.
  Words Split(std::string_view text) {
    if (text.size() > kMaxLarkBytes) {
      Refuse("is over the limit of 64 KiB");
      return {};
    }
    while (!text.empty()) {
      if (text.starts_with("//") || text[0] == '#') {
        text.remove_prefix(std::min(text.find('\n'), text.size()));
        continue;
      }
      const size_t size = FirstWordSize(text);
      if (size > text.size()) {
        Refuse("has a string or a pattern with no end");
        return {};
      }
      const std::string_view word = text.substr(0, size);
      text.remove_prefix(size);
      while (word == "|" && !words_.empty() && words_.back() == "\n") words_.pop_back();
      if (word == "\n" || !Trim(word).empty()) words_.push_back(word);
    }
    return words_;
  }

  void Define(Words line) {
    if (line.empty()) return;
    if (line[0] == "%ignore") return ignored_.push_back(line.subspan(1));
    if (line[0] == "%import" && line.size() > 3 && line[1] == "common") return Import(line);
    if (line[0] == "?" || line[0] == "!") line = line.subspan(1);
    // A priority, such as `.2`, decides only between parses.
    const size_t colon = line.size() > 3 && line[1] == "." ? 3 : 1;
    if (line.size() <= colon || line[colon] != ":" || !IsLarkNameByte(line[0][0])) {
      return Refuse("has a line that is no rule, no %ignore and no %import from 'common'");
    }
    definitions_[line[0]] = line.subspan(colon + 1);
  }

  // `%import common.INT`, `%import common.INT -> COUNT` or `%import common (INT, WS)`.
  void Import(Words line) {
    for (size_t at = 3; at < line.size(); ++at) {
      if (!IsLarkNameByte(line[at][0])) continue;
      const auto found = kCommonTerminals.find(line[at]);
      if (found == kCommonTerminals.end()) {
        return Refuse(fmt::format("imports {}, which is not known", line[at]));
      }
      if (at + 2 < line.size() && line[at + 1] == "->") at += 2;
      patterns_[line[at]] = found->second;
    }
  }

  std::string Named(std::string_view name, int32_t depth) {
    if (const auto known = patterns_.find(name); known != patterns_.end()) {
      if (known->second) return *known->second;
      if (!may_recur_) Refuse(fmt::format("has the recursive rule '{}'", name));
      rules_.push_back({name});
      return known->second.emplace(PatternOfCode(kRuleCalls.first + rules_.size() - 1));
    }
    const auto found = definitions_.find(name);
    if (found == definitions_.end()) {
      Refuse(fmt::format("has no rule '{}'", name));
      return {};
    }
    patterns_[name] = std::nullopt;
    std::string pattern = Whole(found->second, IsTerminal(name), depth + 1);
    std::optional<std::string>& call = patterns_[name];
    if (!call) return call.emplace(std::move(pattern));
    called_bytes_ += pattern.size();
    std::ranges::find(rules_.rbegin(), rules_.rend(), name, &Rule::name)->pattern =
        std::move(pattern);
    return *call;
  }

  std::string Whole(Words words, bool is_terminal, int32_t depth) {
    std::string pattern = Choice(words, is_terminal, depth);
    if (!words.empty()) Refuse(fmt::format("has '{}' out of place", words[0]));
    return pattern;
  }

  // These take what they read off `words`. What they return can be put beside another as it is.
  std::string Choice(Words& words, bool is_terminal, int32_t depth) {
    if (depth > kMaxLarkDepth) Refuse(fmt::format("nests deeper than {}", kMaxLarkDepth));
    std::string pattern;
    bool has_bar = false;
    while (problem_.empty() && !words.empty() && words[0] != ")" && words[0] != "]") {
      if (Skip(words, "->")) {
        Take(words);  // It names a node of the parse tree.
      } else if (Skip(words, "|")) {
        pattern += '|';
        has_bar = true;
      } else {
        pattern += Repeated(Atom(words, is_terminal, depth), words);
        CheckSize(called_bytes_ + pattern.size());
      }
    }
    return has_bar ? fmt::format("(?:{})", pattern) : pattern;
  }

  std::string Atom(Words& words, bool is_terminal, int32_t depth) {
    const std::string_view word = Take(words);
    if (word == "(" || word == "[") {
      const std::string inner = Choice(words, is_terminal, depth + 1);
      if (!Skip(words, word == "(" ? ")" : "]")) Refuse("has a bracket that is not closed");
      return word == "(" ? inner : fmt::format("(?:{})?", inner);
    }
    // What is ignored may stand between terminals, and not inside one.
    const std::string_view gap = is_terminal ? std::string_view() : gap_;
    if (word[0] == '/') return Pattern(word).append(gap);
    if (word[0] == '"') {
      if (!Skip(words, "..")) return Literal(word).append(gap);
      const std::string first = EndOfRange(word);
      return fmt::format("[{}-{}]{}", first, EndOfRange(Take(words)), gap);
    }
    if (!IsLarkNameByte(word[0])) {
      Refuse(fmt::format("has '{}' out of place", word));
      return {};
    }
    return Named(word, depth).append(IsTerminal(word) ? gap : "");
  }

  // It is parsed alone, lest it close the group around it.
  std::string Pattern(std::string_view word) {
    if (!word.ends_with('/')) Refuse("has a pattern with flags");
    const std::string_view pattern = word.substr(1, word.size() - 2);
    CheckSize(parsed_bytes_ += pattern.size());
    if (!problem_.empty()) return {};
    const Result<RegexNode> parsed = ParseRegex(pattern);
    parsed ? CheckNodes(*parsed) : Refuse(parsed.error().message);
    return fmt::format("(?:{})", pattern);
  }

  void CheckNodes(const RegexNode& node) {
    using enum RegexNode::Kind;
    if (IsLarkCall(node)) Refuse("has a pattern with a surrogate");
    looks_around_ |=
        node.kind == kStart || node.kind == kEnd || node.kind == kAhead || node.kind == kNotAhead;
    for (const RegexNode& part : node.parts) CheckNodes(part);
  }

  std::string Literal(std::string_view quoted) {
    const bool any_case = quoted.ends_with('i');
    std::string pattern;
    for (std::string_view text = quoted.substr(1, quoted.size() - (any_case ? 3 : 2));
         !text.empty();) {
      const std::string_view before = text;
      const std::optional<char32_t> code = TakeLarkCharacter(text);
      if (!code) {
        Refuse("has a string with a bad hexadecimal escape");
        break;
      }
      const auto byte = static_cast<char>(*code);
      if (*code >= 0x80) {
        pattern += before[0] == '\\' ? PatternOfCode(*code)
                                     : std::string(before.substr(0, before.size() - text.size()));
      } else if (any_case && std::isalpha(byte) != 0) {
        pattern += {'[', static_cast<char>(byte | 0x20), static_cast<char>(byte & ~0x20), ']'};
      } else {
        if (std::string_view("\\^$.*+?()[]{}|").find(byte) != std::string_view::npos) {
          pattern += '\\';
        }
        pattern += byte;
      }
    }
    return pattern;
  }

  std::string EndOfRange(std::string_view word) {
    if (word.size() > 2 && word.starts_with('"') && word.ends_with('"')) {
      std::string_view text = word.substr(1, word.size() - 2);
      if (TakeLarkCharacter(text) && text.empty()) return Literal(word);
    }
    Refuse("has a range whose ends are not one character each");
    return {};
  }

  std::string Repeated(std::string atom, Words& words) {
    std::string count;
    if (const bool braced = Skip(words, "{"); braced || Skip(words, "~")) {
      const std::string_view least = TakeDigits(words);
      const std::string_view most = Skip(words, braced ? "," : "..") ? TakeDigits(words) : least;
      const bool is_whole = braced ? Skip(words, "}") && !(least.empty() && most.empty())
                                   : !least.empty() && !most.empty();
      if (!is_whole) Refuse("has a bad count, which must be as in ~2, ~2..5 or {2,5}");
      count = fmt::format("{{{},{}}}", least, most);
    } else if (!words.empty() && (words[0] == "?" || words[0] == "*" || words[0] == "+")) {
      count = Take(words);
    }
    return count.empty() ? std::move(atom) : fmt::format("(?:{}){}", atom, count);
  }

  static bool IsTerminal(std::string_view name) {
    return std::ranges::none_of(name, [](uint8_t byte) { return std::islower(byte) != 0; });
  }

  static std::string_view Take(Words& words) {
    return words.empty() ? "" : std::exchange(words, words.subspan(1)).front();
  }

  static std::string_view TakeDigits(Words& words) {
    const bool is_number =
        !words.empty() && words[0].find_first_not_of("0123456789") == std::string_view::npos;
    return is_number ? Take(words) : "";
  }

  static bool Skip(Words& words, std::string_view word) {
    return !words.empty() && words[0] == word && !Take(words).empty();
  }

  // Rules that each name the next one twice would otherwise take exponential room.
  void CheckSize(size_t bytes) {
    if (bytes <= kMaxPatternBytes) return;
    Refuse(
        fmt::format("is over the limit of {} bytes, with its rules written out", kMaxPatternBytes));
  }

  void Refuse(std::string problem) {
    if (problem_.empty()) problem_ = std::move(problem);
  }

  const bool may_recur_;
  std::vector<std::string_view> words_;
  std::map<std::string_view, Words> definitions_;
  std::vector<Words> ignored_;
  std::map<std::string_view, std::optional<std::string>> patterns_;  // Nothing while it is read.
  std::vector<Rule> rules_ = {{"start"}};
  size_t called_bytes_ = 0;  // Of the rules that recur.
  size_t parsed_bytes_ = 0;  // Of the grammar's own patterns.
  bool looks_around_ = false;
  std::string gap_;
  std::string problem_;
};

}  // namespace

Result<std::string> PatternOfLark(std::string_view grammar) {
  return LarkReader(/*may_recur=*/false).Read(grammar).map([](const auto& rules) {
    return rules[0].pattern;
  });
}

Result<std::vector<GrammarRule>> RulesOfLark(std::string_view grammar) {
  const auto written = LarkReader(/*may_recur=*/true).Read(grammar);
  if (!written) return Fail(written.error());
  std::vector<GrammarRule> rules;
  for (const auto& [name, pattern] : *written) {
    Result<RegexNode> body = ParseRegex(pattern);
    if (!body) return Fail(body.error());
    TakeCallsOutOfClasses(*body);
    rules.push_back({std::string(name), std::move(*body)});
  }
  return rules;
}

}  // namespace kvkeep
