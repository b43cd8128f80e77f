#include "server/grammar/rule_automata.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>

namespace kvkeep {
namespace {

constexpr int32_t kMaxRuleDepth = 256;  // Of nodes, across calls. It bounds every recursion here.
constexpr int64_t kStepsPerNode = 64;   // Which bounds the memory of copies too.

enum class RuleSide { kFirst, kLast };

// A node as `with_call` beside a call at one of its sides, or else as `without`.
struct CallSplit {
  RegexNode with_call{.kind = RegexNode::Kind::kChoice};  // With no parts, it matches nothing.
  RegexNode without{.kind = RegexNode::Kind::kChoice};
  bool found = false;
};

CallSplit SplitAtCall(RegexNode node, size_t rule, RuleSide side) {
  using enum RegexNode::Kind;
  if (RuleCalledBy(node) == rule) return {.with_call = {}, .found = true};
  CallSplit split;
  if (node.kind == kChoice || (node.kind == kRepeat && node.max == 1)) {
    if (node.kind == kRepeat && node.min == 0) split.without.parts.emplace_back();
    for (RegexNode& part : node.parts) {
      CallSplit each = SplitAtCall(std::move(part), rule, side);
      if (each.found) split.with_call.parts.push_back(std::move(each.with_call));
      split.without.parts.push_back(std::move(each.without));
      split.found |= each.found;
    }
    return split;
  }
  if (node.kind == kSequence && !node.parts.empty()) {
    const size_t at = side == RuleSide::kFirst ? 0 : node.parts.size() - 1;
    CallSplit edge = SplitAtCall(std::exchange(node.parts[at], {}), rule, side);
    split.found = edge.found;
    if (edge.found) (split.with_call = node).parts[at] = std::move(edge.with_call);
    node.parts[at] = std::move(edge.without);
  }
  split.without = std::move(node);
  return split;
}

// Arden's rule: `a ::= x a | y` is `x* y`, and `a ::= a x | y` is `y x*`.
void TurnRecursionIntoLoops(RegexNode& body, size_t rule) {
  for (const RuleSide side : {RuleSide::kFirst, RuleSide::kLast}) {
    CallSplit split = SplitAtCall(std::exchange(body, {}), rule, side);
    if (!split.found) {
      body = std::move(split.without);
      continue;
    }
    body.parts.push_back(std::move(split.without));
    body.parts.push_back({.kind = RegexNode::Kind::kRepeat, .parts = {std::move(split.with_call)}});
    if (side == RuleSide::kLast) std::swap(body.parts[0], body.parts[1]);
  }
}

// The first fault is kept, and ends the work.
class RuleCompiler {
 public:
  RuleCompiler(std::vector<GrammarRule> rules, WorkBudget& budget)
      : rules_(std::move(rules)), budget_(budget), visits_(rules_.size()), empty_(rules_.size()) {}

  Result<RuleAutomata> Compile() {
    for (size_t rule = 0; rule < rules_.size(); ++rule)
      TurnRecursionIntoLoops(rules_[rule].body, rule);
    FindNesting(CallOf(0), 0);
    made_.root = AutomatonOf(CallOf(0), 0);
    for (auto& [rule, automaton] : made_.called) {
      automaton = WithoutEmptyText(AutomatonOf(rules_[rule].body, rule));
      if (automaton.states.empty() || automaton.states[0].edges.empty())
        Refuse(rule, "matches no text");
    }
    FindFollowers();
    if (problem_.empty()) CheckChoices(made_.root, 0, {});
    for (const auto& [rule, automaton] : made_.called)
      CheckChoices(automaton, rule, followers_[rule]);
    if (!problem_.empty()) return Fail(ErrorCode::kUnsupported, problem_);
    return std::move(made_);
  }

 private:
  using enum RegexNode::Kind;
  enum class Visit { kNotYet, kOpen, kDone };

  bool MayGoOn(int32_t depth, int64_t steps = kStepsPerNode) {
    if (problem_.empty() && (depth > kMaxRuleDepth || !budget_.Spend(steps)))
      problem_ = "is too complex";
    return problem_.empty();
  }

  void Refuse(size_t rule, std::string_view problem) {
    if (problem_.empty())
      problem_ = fmt::format("has a rule '{:.64}' that {}", rules_[rule].name, problem);
  }

  // Every cycle of calls passes through one of the rules that this adds to `called`.
  void FindNesting(const RegexNode& node, int32_t depth) {
    if (!MayGoOn(depth, 1)) return;
    for (const RegexNode& part : node.parts) FindNesting(part, depth + 1);
    const std::optional<size_t> rule = RuleCalledBy(node);
    if (rule && visits_[*rule] == Visit::kOpen) made_.called[*rule];
    if (!rule || visits_[*rule] != Visit::kNotYet) return;
    visits_[*rule] = Visit::kOpen;
    FindNesting(rules_[*rule].body, depth + 1);
    visits_[*rule] = Visit::kDone;
  }

  // It sees just what can come first, so a rule that it meets inside itself is left-recursive.
  bool MatchesEmpty(const RegexNode& node, int32_t depth) {
    if (!MayGoOn(depth, 1)) return false;
    if (const std::optional<size_t> rule = RuleCalledBy(node)) {
      if (empty_[*rule]) return *empty_[*rule];
      if (!asked_.insert(*rule).second) Refuse(*rule, "begins with itself, by way of another");
      return *(empty_[*rule] = MatchesEmpty(rules_[*rule].body, depth + 1));
    }
    const auto empty = [&](const RegexNode& part) { return MatchesEmpty(part, depth + 1); };
    if (node.kind == kSequence) return std::ranges::all_of(node.parts, empty);
    return std::ranges::count_if(node.parts, empty) > 0 || (node.kind == kRepeat && node.min == 0);
  }

  // A call that is left never matches the empty text. If its rule can, the call is optional.
  RegexNode Inlined(const RegexNode& node, int32_t depth) {
    if (!MayGoOn(depth, kStepsPerNode + std::ssize(node.characters))) return {};
    if (const std::optional<size_t> rule = RuleCalledBy(node)) {
      if (!made_.called.contains(*rule)) return Inlined(rules_[*rule].body, depth + 1);
      return {.kind = kRepeat, .parts = {node}, .min = MatchesEmpty(node, 0) ? 0 : 1, .max = 1};
    }
    RegexNode copy{node.kind, {}, node.characters, node.min, node.max};
    for (const RegexNode& part : node.parts) copy.parts.push_back(Inlined(part, depth + 1));
    return copy;
  }

  Automaton AutomatonOf(const RegexNode& body, size_t rule) {
    RegexNode whole{.parts = {{.kind = kStart}, {}, {.kind = kEnd}}};
    whole.parts[1] = Inlined(body, 0);
    std::optional<Automaton> automaton =
        problem_.empty() ? TextMatching(whole, budget_) : std::nullopt;
    if (!automaton) Refuse(rule, "is too complex");
    if (automaton && automaton->states.empty()) Refuse(rule, "matches no text");
    return std::move(automaton).value_or(Automaton{});
  }

  // A new start, to which no edge leads back.
  static Automaton WithoutEmptyText(Automaton automaton) {
    if (automaton.states.empty()) return automaton;
    for (Automaton::State& state : automaton.states) {
      for (Automaton::Edge& edge : state.edges) ++edge.target;
    }
    automaton.states.insert(automaton.states.begin(), {automaton.states[0].edges});
    return automaton;
  }

  // The characters with which each edge can begin. They overlap if two edges compete.
  CharSet Reads(const Automaton::State& state, int32_t depth = 0) {
    CharSet ranges;
    for (const Automaton::Edge& edge : state.edges) {
      if (!MayGoOn(depth, 1)) break;
      const std::vector<size_t> calls = CallsOf(edge);
      if (calls.empty()) ranges.push_back(edge.characters);
      for (const size_t rule : calls) {
        const CharSet first = Reads(made_.called.at(rule).states[0], depth + 1);
        ranges.insert(ranges.end(), first.begin(), first.end());
      }
    }
    return ranges;
  }

  // Returns whether any grew.
  bool AddFollowers(const Automaton& caller, const CharSet& after_caller) {
    bool grew = false;
    for (const Automaton::State& state : caller.states) {
      for (const Automaton::Edge& edge : state.edges) {
        if (!MayGoOn(0, 1)) return false;
        for (const size_t rule : CallsOf(edge)) {
          CharSet all = MayComeNext(caller.states[edge.target], after_caller);
          all.insert(all.end(), followers_[rule].begin(), followers_[rule].end());
          all = Normalize(std::move(all));
          MayGoOn(0, std::ssize(all));
          grew |= std::exchange(followers_[rule], all) != all;
        }
      }
    }
    return grew;
  }

  void FindFollowers() {
    for (bool grew = true; grew && problem_.empty();) {
      grew = AddFollowers(made_.root, {});
      for (const auto& [rule, automaton] : made_.called)
        grew |= AddFollowers(automaton, CharSet(followers_[rule]));
    }
  }

  CharSet MayComeNext(const Automaton::State& state, const CharSet& after_rule) {
    CharSet ranges = Reads(state);
    if (state.accepts) ranges.insert(ranges.end(), after_rule.begin(), after_rule.end());
    return ranges;
  }

  void CheckChoices(const Automaton& automaton, size_t rule, const CharSet& after_rule) {
    const auto overlap = [](const CharRange& one, const CharRange& next) {
      return next.first <= one.last;
    };
    for (const Automaton::State& state : automaton.states) {
      CharSet ranges = MayComeNext(state, after_rule);
      if (!MayGoOn(0, std::ssize(ranges))) return;
      std::ranges::sort(ranges);
      made_.width = std::max(made_.width, std::ssize(ranges));
      if (std::ranges::adjacent_find(ranges, overlap) == ranges.end()) continue;
      Refuse(rule,
             "is ambiguous: the next character must tell where a recursive rule begins and ends");
    }
  }

  std::vector<GrammarRule> rules_;
  WorkBudget& budget_;
  std::vector<Visit> visits_;               // [rule]
  std::vector<std::optional<bool>> empty_;  // [rule] Whether it matches the empty text.
  std::set<size_t> asked_;                  // Those for which that has been asked.
  std::map<size_t, CharSet> followers_;     // What can come after each called rule.
  RuleAutomata made_;
  std::string problem_;
};

}  // namespace

std::vector<size_t> CallsOf(const Automaton::Edge& edge) {
  std::vector<size_t> rules;
  if (edge.characters.first < kRuleCalls.first || edge.characters.last > kRuleCalls.last)
    return rules;
  for (char32_t call = edge.characters.first; call <= edge.characters.last; ++call) {
    rules.push_back(call - kRuleCalls.first);
  }
  return rules;
}

Result<RuleAutomata> CompileRules(std::vector<GrammarRule> rules, WorkBudget& budget) {
  return RuleCompiler(std::move(rules), budget).Compile();
}

}  // namespace kvkeep
