#include "server/grammar/lark.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "lib/base/strings.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxLarkBytes = 65536;
// Rules that each name the next one twice would otherwise take exponential room.
constexpr size_t kMaxExpandedBytes = 4096;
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

// Lark's escapes in a string are those of a pattern, so only what has none needs one.
std::string PatternOfLiteral(std::string_view quoted) {
  const bool any_case = quoted.ends_with('i');
  const std::string_view text = quoted.substr(1, quoted.size() - (any_case ? 3 : 2));
  std::string pattern;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<uint8_t>(text[at]);
    if (byte == '\\') {
      const size_t size = text[at + 1] == 'u' ? 6 : (text[at + 1] == 'x' ? 4 : 2);
      pattern += text.substr(at, size);
      at += size - 1;
    } else if (any_case && std::isalpha(byte) != 0) {
      pattern += {'[', static_cast<char>(byte | 0x20), static_cast<char>(byte & ~0x20), ']'};
    } else {
      if (std::string_view("^$.*+?()[]{}|").find(text[at]) != std::string_view::npos) {
        pattern += '\\';
      }
      pattern += text[at];
    }
  }
  return pattern;
}

// Nothing is read after the first fault, so no caller needs to check for one.
class LarkReader {
 public:
  Result<std::string> Read(std::string_view grammar) {
    Words words = Split(grammar);
    while (!words.empty()) {
      const auto end = std::ranges::find(words, "\n");
      Define({words.begin(), end});
      words = {end == words.end() ? end : end + 1, words.end()};
    }
    for (const Words& ignored : ignored_) {
      gap_ += (gap_.empty() ? "" : "|") + Whole(ignored, /*is_terminal=*/true, 0);
      CheckSize(gap_);
    }
    if (!gap_.empty()) gap_ = fmt::format("(?:{})*", gap_);
    std::string pattern = gap_ + Named("start", 0);
    if (problem_.empty()) return pattern;
    return Fail(ErrorCode::kUnsupported, problem_);
  }

 private:
  using Words = std::span<const std::string_view>;

  // A line break ends a definition, unless a bar begins the next line.
  Words Split(std::string_view text) {
    if (text.size() > kMaxLarkBytes) {
      Refuse("is over the limit of 64 KiB");
      return {};
    }
    while (!text.empty()) {
      size_t size = 1;
      if (text.starts_with("//") || text[0] == '#') {
        text.remove_prefix(std::min(text.find('\n'), text.size()));
        continue;
      }
      if (text[0] == '"' || text[0] == '/') {
        while (size < text.size() && text[size] != text[0]) size += text[size] == '\\' ? 2 : 1;
        if (size++ >= text.size()) {
          Refuse("has a string or a pattern with no end");
          return {};
        }
        const std::string_view flags = text[0] == '"' ? "i" : "imslux";
        if (size < text.size() && flags.find(text[size]) != std::string_view::npos) ++size;
      } else if (IsLarkNameByte(text[0]) || text[0] == '%') {
        size = std::find_if_not(text.begin() + 1, text.end(), IsLarkNameByte) - text.begin();
      } else if (text.starts_with("->") || text.starts_with("..")) {
        size = 2;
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
      if (!known->second) Refuse(fmt::format("has the recursive rule '{}'", name));
      return known->second.value_or("");
    }
    const auto found = definitions_.find(name);
    if (found == definitions_.end()) {
      Refuse(fmt::format("has no rule '{}'", name));
      return {};
    }
    patterns_[name] = std::nullopt;
    std::string pattern = Whole(found->second, IsTerminal(name), depth + 1);
    patterns_[name] = pattern;
    return pattern;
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
        CheckSize(pattern);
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
    if (word[0] == '/') {
      if (!word.ends_with('/')) Refuse("has a pattern with flags");
      return fmt::format("(?:{}){}", word.substr(1, word.size() - 2), gap);
    }
    if (word[0] == '"') {
      if (!Skip(words, "..")) return PatternOfLiteral(word).append(gap);
      const std::string_view last = Take(words);
      if (!last.starts_with('"')) {
        Refuse("has a range with no end");
        return {};
      }
      return fmt::format("[{}-{}]{}", PatternOfLiteral(word), PatternOfLiteral(last), gap);
    }
    if (!IsLarkNameByte(word[0])) {
      Refuse(fmt::format("has '{}' out of place", word));
      return {};
    }
    return Named(word, depth).append(IsTerminal(word) ? gap : "");
  }

  static std::string Repeated(std::string atom, Words& words) {
    std::string count;
    if (Skip(words, "~")) {
      count = fmt::format("{{{}", Take(words));
      count += Skip(words, "..") ? fmt::format(",{}}}", Take(words)) : "}";
    } else if (!words.empty() && words[0] == "{") {
      while (!words.empty() && !count.ends_with('}')) count += Take(words);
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

  static bool Skip(Words& words, std::string_view word) {
    return !words.empty() && words[0] == word && !Take(words).empty();
  }

  void CheckSize(const std::string& pattern) {
    if (pattern.size() <= kMaxExpandedBytes) return;
    Refuse(fmt::format("is over the limit of {} bytes, with its rules written out",
                       kMaxExpandedBytes));
  }

  void Refuse(std::string problem) {
    if (problem_.empty()) problem_ = std::move(problem);
  }

  std::vector<std::string_view> words_;
  std::map<std::string_view, Words> definitions_;
  std::vector<Words> ignored_;
  std::map<std::string_view, std::optional<std::string>> patterns_;  // Nothing while it is read.
  std::string gap_;
  std::string problem_;
};

}  // namespace

Result<std::string> PatternOfLark(std::string_view grammar) { return LarkReader().Read(grammar); }

}  // namespace kvkeep
