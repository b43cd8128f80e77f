#include "server/grammar/text_grammar.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "server/grammar/lark.h"
#include "server/grammar/regex.h"
#include "server/grammar/rule_automata.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxTextFormBytes = 256 << 10;
constexpr int64_t kTextFormSteps = 8'000'000;

// A rule for each state, the first of which is `start`. A call that ends its rule is written last,
// so that libllama's stack does not grow with it.
void WriteAutomaton(const Automaton& automaton, const std::string& start,
                    const std::map<size_t, std::string>& called, Gbnf& gbnf) {
  std::vector<std::string> names = {start};
  while (names.size() < automaton.states.size()) names.push_back(gbnf.NewName());
  const auto then = [&](int32_t target) {
    return automaton.states[target].edges.empty() ? "" : " " + names[target];
  };
  for (size_t id = 0; id < names.size(); ++id) {
    std::vector<std::string> ways;
    std::map<int32_t, CharSet> reads;
    for (const Automaton::Edge& edge : automaton.states[id].edges) {
      const std::vector<size_t> calls = called.empty() ? std::vector<size_t>() : CallsOf(edge);
      for (const size_t rule : calls) ways.push_back(called.at(rule) + then(edge.target));
      if (calls.empty()) reads[edge.target].push_back(edge.characters);
    }
    for (const auto& [target, set] : reads)
      ways.push_back(GbnfClass(Normalize(set)) + then(target));
    if (automaton.states[id].accepts) ways.emplace_back(R"("")");
    gbnf.Define(names[id], fmt::to_string(fmt::join(ways, " | ")));
  }
}

GbnfTerm WriteAutomata(const RuleAutomata& automata, Gbnf& gbnf) {
  std::map<size_t, std::string> called;
  for (const auto& [rule, automaton] : automata.called) called[rule] = gbnf.NewName();
  for (const auto& [rule, automaton] : automata.called)
    WriteAutomaton(automaton, called[rule], called, gbnf);
  GbnfTerm term{gbnf.NewName(), automata.width};
  WriteAutomaton(automata.root, term.text, called, gbnf);
  return term;
}

// The whole text must match.
Result<RuleAutomata> CompileWholeRegex(const std::string& regex, WorkBudget& budget) {
  Result<std::optional<Automaton>> made = AnchoredPattern(regex).and_then(
      [&](const std::string& pattern) { return TextMatching(pattern, budget); });
  if (!made) return Fail(made.error());
  std::optional<Automaton>& automaton = *made;
  if (!automaton) return Fail(ErrorCode::kUnsupported, "is too complex");
  if (automaton->states.empty()) return Fail(ErrorCode::kUnsupported, "matches no text");
  RuleAutomata automata{.root = std::move(*automaton)};
  for (const Automaton::State& state : automata.root.states) {
    automata.width = std::max(automata.width, std::ssize(state.edges));
  }
  return automata;
}

// As in vLLM, a grammar that has no rule of GBNF is Lark's.
Result<RuleAutomata> CompileTextForm(TextForm::Kind kind, const std::string& text) {
  WorkBudget budget(kTextFormSteps);
  if (kind == TextForm::Kind::kRegex) return CompileWholeRegex(text, budget);
  const bool is_gbnf = text.find("::=") != std::string::npos;
  if (!is_gbnf) {
    // Unlike rules, one pattern may have anchors and lookaheads.
    const Result<std::string> regex = PatternOfLark(text);
    if (regex) return CompileWholeRegex(*regex, budget);
  }
  return (is_gbnf ? ReadGbnf(text) : RulesOfLark(text))
      .and_then(
          [&](std::vector<GrammarRule> rules) { return CompileRules(std::move(rules), budget); });
}

Result<GbnfTerm> WriteTextForm(const TextForm& form, Gbnf& gbnf) {
  size_t bytes = 0;
  for (const std::string& text : form.texts) bytes += text.size();
  if (bytes > kMaxTextFormBytes) {
    return Fail(ErrorCode::kUnsupported,
                fmt::format("is over the limit of {} bytes", kMaxTextFormBytes));
  }
  if (form.kind == TextForm::Kind::kChoice) {
    std::map<std::string, std::string> choices;
    for (const std::string& text : form.texts) choices[text];
    return gbnf.OneOf(choices);
  }
  return CompileTextForm(form.kind, form.texts.front()).map([&](const RuleAutomata& automata) {
    return WriteAutomata(automata, gbnf);
  });
}

}  // namespace

Result<GbnfTerm> AddTextForm(const TextForm& form, Gbnf& gbnf) {
  Result<GbnfTerm> term = WriteTextForm(form, gbnf);
  if (term) return term;
  return Fail(term.error().code, fmt::format("'{}' {}.", form.path, term.error().message),
              form.path);
}

}  // namespace kvkeep
