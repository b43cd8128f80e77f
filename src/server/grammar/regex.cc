#include "server/grammar/regex.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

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

// Recursive descent. The first fault empties the input, so no caller needs to check for one.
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

// Thompson's construction. It borrows the regex.
class Nfa {
 public:
  static constexpr int32_t kMatched = 0;

  explicit Nfa(WorkBudget& budget) : budget_(budget) {}

  // Returns the state from which `node` leads to `next`.
  int32_t Build(const RegexNode& node, int32_t next) {
    using enum RegexNode::Kind;
    if (!budget_.Spend(1) || too_large()) return next;
    if (node.kind == kRepeat) return BuildRepeat(node, next);
    if (node.kind == kSequence) {
      for (size_t i = node.parts.size(); i-- > 0;) next = Build(node.parts[i], next);
      return next;
    }
    if (node.kind != kChoice) return Add({&node, {next}});
    State fork;
    for (const RegexNode& part : node.parts) fork.next.push_back(Build(part, next));
    return Add(std::move(fork));
  }

  bool too_large() const { return states_.size() > kMaxStates; }

  // The characters that a state reads, if any, and where they lead.
  const CharSet* Characters(int32_t id) const {
    const RegexNode* test = states_[id].test;
    return test != nullptr && test->kind == RegexNode::Kind::kCharacter ? &test->characters
                                                                        : nullptr;
  }
  int32_t Next(int32_t id) const { return states_[id].next[0]; }

  // Where `pending` leads without reading, in order. Of states that read nothing, only kMatched and
  // those that wait for the end are kept.
  StateKey Closure(std::vector<int32_t> pending, bool at_start, bool at_end) const {
    using enum RegexNode::Kind;
    std::set<int32_t> seen;
    StateKey reached;
    while (!pending.empty() && budget_.Spend(8)) {
      const int32_t id = pending.back();
      pending.pop_back();
      if (!seen.insert(id).second) continue;
      const auto& [test, next] = states_[id];
      if (id == kMatched) return {kMatched};  // Anything may follow a match.
      if (test == nullptr || (test->kind == kStart && at_start) || (test->kind == kEnd && at_end)) {
        pending.insert(pending.end(), next.begin(), next.end());
      } else if (test->kind != kStart) {
        reached.push_back(id);
      }
    }
    std::ranges::sort(reached);
    return reached;
  }

 private:
  static constexpr size_t kMaxStates = 32768;

  struct State {
    const RegexNode* test = nullptr;  // Null for a fork.
    std::vector<int32_t> next;
  };

  int32_t Add(State state) {
    states_.push_back(std::move(state));
    return static_cast<int32_t>(states_.size() - 1);
  }

  // Unrolled from the end: any loop, then the optional copies, then those that are required.
  int32_t BuildRepeat(const RegexNode& node, int32_t next) {
    const RegexNode& part = node.parts[0];
    int32_t start = next;
    if (!node.max) {
      start = Add({});
      const int32_t again = Build(part, start);
      states_[start].next = {again, next};
    }
    for (int32_t left = node.max.value_or(node.min); left > 0; --left) {
      if (!budget_.Spend(1) || too_large()) break;
      start = Build(part, start);
      if (left > node.min) start = Add({nullptr, {start, next}});
    }
    return start;
  }

  WorkBudget& budget_;
  std::vector<State> states_{1};
};

// For each character at which some state's set begins or ends, the states that come or go.
std::map<char32_t, std::vector<int32_t>> Boundaries(const Nfa& nfa, const StateKey& key,
                                                    WorkBudget& budget) {
  std::map<char32_t, std::vector<int32_t>> changes = {{0, {}}, {kLastCharacter + 1, {}}};
  for (const int32_t id : key) {
    const CharSet* characters = nfa.Characters(id);
    if (characters == nullptr || !budget.Spend(16 * std::ssize(*characters))) continue;
    for (const auto [first, last] : *characters) {
      changes[first].push_back(id);
      changes[last + 1].push_back(id);
    }
  }
  return changes;
}

// The subset construction: a state is the set of those that the NFA can be in.
std::optional<Automaton> Determinize(const RegexNode& regex, WorkBudget& budget) {
  Nfa nfa(budget);
  const int32_t start = nfa.Build(regex, Nfa::kMatched);
  if (nfa.too_large()) return std::nullopt;
  const StateKey matched = {Nfa::kMatched};
  const auto expand = [&](const StateKey& key, const AddEdge& add) {
    if (key == matched) {
      add({0, kLastCharacter}, matched);
      return true;
    }
    // Sweeps the characters in order. Between two boundaries the same states read every one.
    std::set<int32_t> reading;
    char32_t first = 0;
    for (const auto& [boundary, changed] : Boundaries(nfa, key, budget)) {
      if (boundary > first && budget.Spend(std::ssize(reading))) {
        std::vector<int32_t> targets = {start};  // A match may begin anywhere.
        for (const int32_t id : reading) targets.push_back(nfa.Next(id));
        add({first, boundary - 1}, nfa.Closure(std::move(targets), false, false));
      }
      for (const int32_t id : changed) {
        if (!reading.insert(id).second) reading.erase(id);
      }
      first = boundary;
    }
    return nfa.Closure(key, /*at_start=*/false, /*at_end=*/true) == matched;
  };
  return Explore(nfa.Closure({start}, /*at_start=*/true, /*at_end=*/false), expand, budget);
}

}  // namespace

Result<std::optional<Automaton>> TextMatching(std::string_view pattern, WorkBudget& budget) {
  if (pattern.size() > kMaxPatternBytes) {
    return Fail(ErrorCode::kUnsupported,
                fmt::format("is over the limit of {} bytes", kMaxPatternBytes));
  }
  return RegexParser(pattern).Parse().map(
      [&](const RegexNode& regex) { return Determinize(regex, budget); });
}

std::optional<Automaton> TextMatching(const RegexNode& regex, WorkBudget& budget) {
  return Determinize(regex, budget);
}

std::optional<std::string> PatternOfFormat(std::string_view format) {
  const std::string leap_year =
      R"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)";
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|()" +
      leap_year + ")-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,6})?(Z|[+-])" + minute + ")";
  const std::string clock = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string label = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*";
  const std::string host = "(" + label + R"(\.)*)" + label;
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string hex = "[0-9a-fA-F]";
  const std::string group = hex + "{1,4}";
  const std::string groups = "(" + group + "(:" + group + "){0,";
  const std::string in_uri = R"(([\w.~!$&'()*+,;=:@/?-]|%)" + hex + "{2})*";
  const std::map<std::string_view, std::string> patterns = {
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration",
       R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + clock + ")?|" + clock + R"(|\d+W))"},
      {"email", R"([\w+-]+(\.[\w+-]+)*@)" + label + R"(\.)" + host},
      {"hostname", host},
      {"ipv4", octet + R"((\.)" + octet + "){3}"},
      {"ipv6", group + "(:" + group + "){7}|" + groups + "3})?::" + groups + "2})?"},
      {"uri",
       "[a-z][a-z0-9+.-]*://" + host + R"((:\d{1,4})?([/?])" + in_uri + ")?(#" + in_uri + ")?"},
      {"uuid", hex + "{8}(-" + hex + "{4}){3}-" + hex + "{12}"},
  };
  const auto found = patterns.find(format);
  if (found == patterns.end()) return std::nullopt;
  return "^(" + found->second + ")$";
}

}  // namespace kvkeep
