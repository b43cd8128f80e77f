#include "server/grammar/gbnf.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <iterator>
#include <utility>

#include "server/text/utf8.h"

namespace kvkeep {
namespace {

// Larger counts are written in this base, so that their rules stay few.
constexpr int64_t kCountBase = 256;

std::string Spell(char32_t character) {
  if (character < 0x80 && std::isalnum(static_cast<int>(character)) != 0) {
    return {static_cast<char>(character)};
  }
  const uint32_t code = character;
  return code < 0x100 ? fmt::format("\\x{:02X}", code) : fmt::format("\\U{:08X}", code);
}

int64_t LargestUnit(int64_t count) {
  int64_t unit = 1;
  while (unit * kCountBase <= count) unit *= kCountBase;
  return unit;
}

// Of the control characters that have no short escape, one is offered only if nothing else is.
std::string InJsonString(const CharSet& characters) {
  constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\bfnrt";
  CharSet unwanted = Complement(characters);
  CharSet letters;
  for (size_t i = 0; i < kEscaped.size(); ++i) {
    const auto has = [character = static_cast<char32_t>(kEscaped[i])](const CharRange& range) {
      return range.first <= character && character <= range.last;
    };
    const auto letter = static_cast<char32_t>(kLetters[i]);
    if (std::ranges::any_of(characters, has)) letters.push_back({letter, letter});
  }
  unwanted.insert(unwanted.end(), {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
  const CharSet plain = Complement(Normalize(unwanted));
  std::vector<std::string> ways;
  if (!plain.empty()) ways.push_back(GbnfClass(plain));
  if (!letters.empty()) ways.push_back(R"("\\" )" + GbnfClass(letters));
  if (ways.empty()) return GbnfLiteral(fmt::format("\\u{:04x}", uint32_t{characters[0].first}));
  return fmt::to_string(fmt::join(ways, " | "));
}

}  // namespace

std::string GbnfLiteral(std::string_view text) {
  std::string literal = "\"";
  for (const char byte : text) {
    const bool special = byte == '"' || byte == '\\' || static_cast<unsigned char>(byte) < ' ';
    literal += special ? Spell(byte) : std::string{byte};
  }
  return literal + '"';
}

std::string GbnfClass(const CharSet& characters) {
  std::string text = "[";
  for (const auto [first, last] : characters) {
    text += first == last ? Spell(first) : Spell(first) + '-' + Spell(last);
  }
  return text + ']';
}

std::string Gbnf::NewName() { return fmt::format("{}{}", prefix_, names_++); }

void Gbnf::Define(std::string_view name, std::string_view body) {
  fmt::format_to(std::back_inserter(text_), "{} ::= {}\n", name, body);
}

std::string Gbnf::Rule(const std::string& body) {
  if (const GbnfTerm* known = Recall(body)) return known->text;
  std::string name = NewName();
  Define(name, body);
  return Remember(body, {std::move(name)}).text;
}

const GbnfTerm* Gbnf::Recall(const std::string& key) const {
  const auto found = terms_.find(key);
  return found == terms_.end() ? nullptr : &found->second;
}

GbnfTerm Gbnf::Remember(const std::string& key, GbnfTerm term) {
  const auto [entry, added] = terms_.try_emplace(key, term);
  if (added) uncommitted_.push_back(entry);
  return term;
}

void Gbnf::Undo() {
  for (const auto entry : uncommitted_) terms_.erase(entry);
  uncommitted_.clear();
  text_.resize(committed_bytes_);
}

void Gbnf::Commit() {
  uncommitted_.clear();
  committed_bytes_ = text_.size();
}

GbnfTerm Gbnf::OneOf(const std::map<std::string, std::string>& terms_by_text) {
  return OneOf(terms_by_text.begin(), terms_by_text.end(), 0);
}

// The keys agree up to `offset`, where a character begins.
GbnfTerm Gbnf::OneOf(Entry begin, Entry end, size_t offset) {
  const std::string_view first = std::string_view(begin->first).substr(offset);
  if (std::next(begin) == end) return {GbnfLiteral(first) + " " + begin->second};
  // The keys are sorted, so what the first and the last share, all do.
  const std::string_view last = std::string_view(std::prev(end)->first).substr(offset);
  const std::string_view shared = first.substr(
      0, WholeCharactersLength({first.begin(), std::ranges::mismatch(first, last).in1}));
  offset += shared.size();
  const auto character_of = [offset](const auto& entry) -> int64_t {
    std::string_view rest = std::string_view(entry.first).substr(offset);
    return rest.empty() ? -1 : int64_t{TakeCharacter(rest)};
  };
  std::vector<std::string> branches;
  int64_t width = 0;
  while (begin != end) {
    const auto next = std::find_if(
        begin, end, [&](const auto& entry) { return character_of(entry) != character_of(*begin); });
    GbnfTerm branch = OneOf(std::exchange(begin, next), next, offset);
    width = std::max(width, branch.width);
    branches.push_back(std::move(branch.text));
  }
  return {GbnfLiteral(shared) + " " + Rule(fmt::to_string(fmt::join(branches, " | "))),
          std::max(width, std::ssize(branches))};
}

GbnfTerm Gbnf::Repeat(const std::string& item, int64_t min, std::optional<int64_t> max) {
  if (!max) return {Exactly(item, min) + " " + Rule(item + "*")};
  GbnfTerm term{Exactly(item, min) + " " + UpTo(item, *max - min)};
  for (int64_t unit = LargestUnit(*max - min); unit > 1; unit /= kCountBase) ++term.width;
  return term;
}

std::string Gbnf::Exactly(const std::string& item, int64_t count) {
  std::string text = R"("")";
  for (std::string unit = item; count > 0; count /= kCountBase) {
    const int64_t digit = count % kCountBase;
    if (digit > 0) text += " " + Rule(fmt::format("{}{{{}}}", unit, digit));
    if (count >= kCountBase) unit = Rule(fmt::format("{}{{{}}}", unit, kCountBase));
  }
  return text;
}

// Either less than a unit, or a unit and up to the rest. The first parse dies when the unit is
// full.
std::string Gbnf::UpTo(const std::string& item, int64_t count) {
  if (count == 0) return R"("")";
  const std::string key = fmt::format("#{} {}", item, count);
  if (const GbnfTerm* known = Recall(key)) return known->text;
  const int64_t unit = LargestUnit(count);
  std::string rule = UpTo(item, count % unit);
  const std::string less = UpTo(item, unit - 1);
  const std::string whole = unit == 1 ? item : Exactly(item, unit);
  for (int64_t i = 0; i < count / unit; ++i) {
    rule = Rule(fmt::format("{} {} | {}", whole, rule, less));
  }
  return Remember(key, {rule}).text;
}

GbnfTerm Gbnf::Accepted(const Automaton& automaton) { return WriteStates(automaton, {}); }

GbnfTerm Gbnf::Accepted(const LoopedAutomaton& automaton, int64_t rounds) {
  std::map<int32_t, GbnfTerm> loops;
  for (const auto& [head, loop] : automaton.loops) {
    const GbnfTerm round = Accepted(loop);
    (loops[head] = Repeat(round.text, 0, rounds)).width *= round.width;
  }
  return WriteStates(automaton.once, loops);
}

// A rule for each state, with an alternative for each state that it leads to.
GbnfTerm Gbnf::WriteStates(const Automaton& automaton, const std::map<int32_t, GbnfTerm>& before) {
  std::map<CharSet, std::string> classes;
  std::vector<std::string> names(automaton.states.size());
  for (std::string& name : names) name = NewName();
  GbnfTerm term{names[0]};
  int64_t loop_width = 0;
  for (size_t id = 0; id < names.size(); ++id) {
    std::map<int32_t, CharSet> by_target;
    for (const auto& [characters, target] : automaton.states[id].edges) {
      by_target[target].push_back(characters);
    }
    std::vector<std::string> ways;
    ways.reserve(by_target.size() + 1);
    for (const auto& [target, characters] : by_target) {
      std::string& rule = classes[characters];
      if (rule.empty()) rule = Rule(InJsonString(Normalize(characters)));
      ways.push_back(rule + " " + names[target]);
    }
    if (automaton.states[id].accepts) ways.emplace_back(R"("")");
    if (ways.empty()) continue;
    term.width = std::max(term.width, std::ssize(ways) + 1);
    std::string body = fmt::to_string(fmt::join(ways, " | "));
    if (const auto found = before.find(static_cast<int32_t>(id)); found != before.end()) {
      body = fmt::format("{} ({})", found->second.text, body);
      loop_width = std::max(loop_width, found->second.width);
    }
    Define(names[id], body);
  }
  term.width += loop_width;
  return term;
}

}  // namespace kvkeep
