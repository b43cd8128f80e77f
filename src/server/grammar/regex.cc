#include "server/grammar/regex.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

constexpr int64_t kStepsPerUnicodeClass = 8192;

// Thompson's construction. It borrows the regex.
class Nfa {
 public:
  static constexpr int32_t kMatched = 0;

  struct State {
    const RegexNode* test = nullptr;  // Null for a fork.
    std::vector<int32_t> next;
  };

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

  const State& state(int32_t id) const { return states_[id]; }

 private:
  static constexpr size_t kMaxStates = 32768;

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

void AddEdgeBoundaries(const Automaton::State& state, std::vector<char32_t>& boundaries,
                       WorkBudget& budget) {
  if (!budget.Spend(4 * std::ssize(state.edges))) return;
  for (const auto& [characters, target] : state.edges) {
    boundaries.insert(boundaries.end(), {characters.first, characters.last + 1});
  }
}

// What the rest of a text must be like, for the lookaheads that one way of matching has passed.
// Each lookahead is an automaton, and a condition is a set of their states. Condition 0 is empty.
class Conditions {
 public:
  explicit Conditions(WorkBudget& budget) : budget_(budget) { IdOf({}); }

  // Returns its index.
  int32_t Add(Automaton lookahead) {
    automata_.push_back(std::move(lookahead));
    return static_cast<int32_t>(automata_.size() - 1);
  }

  // These give nothing for a condition that no text can meet.
  std::optional<int32_t> With(int32_t id, int32_t lookahead) {
    if (automata_[lookahead].states.empty()) return std::nullopt;
    States states = *sets_[id];
    states.emplace_back(lookahead, 0);
    return IdOf(std::move(states));
  }

  std::optional<int32_t> After(int32_t id, char32_t character) {
    if (id == 0) return 0;
    States states = *sets_[id];
    for (auto& [lookahead, state] : states) {
      const std::optional<int32_t> next = automata_[lookahead].states[state].Next(character);
      if (!next) return std::nullopt;
      state = *next;
    }
    return IdOf(std::move(states));
  }

  bool MayEnd(int32_t id) const {
    return std::ranges::all_of(*sets_[id], [&](const auto& each) { return At(each).accepts; });
  }

  void AddBoundaries(int32_t id, std::vector<char32_t>& boundaries) const {
    for (const auto& each : *sets_[id]) AddEdgeBoundaries(At(each), boundaries, budget_);
  }

 private:
  using States = std::vector<std::pair<int32_t, int32_t>>;  // A lookahead, and its state.

  const Automaton::State& At(const States::value_type& each) const {
    return automata_[each.first].states[each.second];
  }

  int32_t IdOf(States states) {
    budget_.Spend(4 * std::ssize(states));
    std::erase_if(states, [&](const auto& each) {
      const auto& [edges, accepts] = At(each);
      return accepts && edges.size() == 1 && edges[0].target == each.second &&
             edges[0].characters == CharRange{0, kLastCharacter};
    });
    std::ranges::sort(states);
    states.erase(std::ranges::unique(states).begin(), states.end());
    const auto [entry, added] = ids_.try_emplace(std::move(states), sets_.size());
    if (added) sets_.push_back(&entry->first);
    return entry->second;
  }

  WorkBudget& budget_;
  std::vector<Automaton> automata_;
  std::map<States, int32_t> ids_;
  std::vector<const States*> sets_;
};

// The subset construction. A thread is a state of the NFA and its condition, and a key is the state
// of `within` followed by all the threads.
class Determinizer {
 public:
  struct Options {
    bool searches = true;  // A match may begin anywhere.
    bool at_start = true;  // Of the whole text.
    bool negated = false;
  };

  Determinizer(const RegexNode& regex, const Automaton& within, Options options, WorkBudget& budget)
      : within_(within),
        options_(options),
        budget_(budget),
        nfa_(budget),
        start_(nfa_.Build(regex, Nfa::kMatched)),
        conditions_(budget) {}

  std::optional<Automaton> Run() {
    if (nfa_.too_large()) return std::nullopt;
    if (within_.states.empty()) return Automaton{};
    std::optional<Automaton> automaton = Explore(
        KeyOf(0, Closure({{start_, 0}}, options_.at_start, /*at_end=*/false)),
        [&](const StateKey& key, const AddEdge& add) { return Expand(key, add); }, budget_);
    return too_complex_ ? std::nullopt : std::move(automaton);
  }

 private:
  using enum RegexNode::Kind;
  using Thread = std::pair<int32_t, int32_t>;
  using Threads = std::vector<Thread>;

  static StateKey KeyOf(int32_t within, const Threads& threads) {
    StateKey key = {within};
    for (const auto& [state, condition] : threads) key.insert(key.end(), {state, condition});
    return key;
  }

  bool Expand(const StateKey& key, const AddEdge& add) {
    const Automaton::State& within = within_.states[key[0]];
    Threads threads;
    for (size_t i = 1; i < key.size(); i += 2) threads.emplace_back(key[i], key[i + 1]);
    const std::vector<char32_t> boundaries = Boundaries(within, threads);
    std::map<Threads, Threads> closures;  // The ranges of one class all lead to the same.
    for (size_t i = 0; i + 1 < boundaries.size() && !too_complex_; ++i) {
      const std::optional<int32_t> next = within.Next(boundaries[i]);
      if (!next || !budget_.Spend(2 * std::ssize(threads))) continue;
      const auto [entry, added] = closures.try_emplace(Read(threads, boundaries[i]));
      if (added) entry->second = Closure(entry->first, /*at_start=*/false, /*at_end=*/false);
      if (entry->second.empty() && !options_.negated) continue;
      add({boundaries[i], boundaries[i + 1] - 1}, KeyOf(*next, entry->second));
    }
    const auto has_matched = [&](const Thread& thread) {
      return thread.first == Nfa::kMatched && conditions_.MayEnd(thread.second);
    };
    const Threads last = Closure(std::move(threads), /*at_start=*/false, /*at_end=*/true);
    return within.accepts && std::ranges::any_of(last, has_matched) != options_.negated;
  }

  // Between two of these, every character has the same effect.
  std::vector<char32_t> Boundaries(const Automaton::State& within, const Threads& threads) const {
    std::vector<char32_t> boundaries = {0, kLastCharacter + 1};
    AddEdgeBoundaries(within, boundaries, budget_);
    for (const auto& [state, condition] : threads) {
      conditions_.AddBoundaries(condition, boundaries);
      const RegexNode* test = nfa_.state(state).test;
      if (test == nullptr || !budget_.Spend(4 * std::ssize(test->characters))) continue;
      for (const auto [first, last] : test->characters) {
        boundaries.insert(boundaries.end(), {first, last + 1});
      }
    }
    std::ranges::sort(boundaries);
    boundaries.erase(std::ranges::unique(boundaries).begin(), boundaries.end());
    return boundaries;
  }

  Threads Read(const Threads& threads, char32_t character) {
    Threads moved;
    if (options_.searches) moved.emplace_back(start_, 0);
    for (const auto& [state, condition] : threads) {
      const auto& [test, next] = nfa_.state(state);
      // Anything may follow a match.
      if (state != Nfa::kMatched && !Contains(test->characters, character)) continue;
      if (const std::optional<int32_t> after = conditions_.After(condition, character)) {
        moved.emplace_back(state == Nfa::kMatched ? state : next[0], *after);
      }
    }
    return moved;
  }

  // Where `pending` leads without reading, in order. Of states that read nothing, only kMatched and
  // those that wait for the end are kept.
  Threads Closure(Threads pending, bool at_start, bool at_end) {
    std::set<Thread> seen;
    Threads reached;
    while (!pending.empty() && budget_.Spend(8)) {
      const Thread thread = pending.back();
      pending.pop_back();
      if (thread == Thread{Nfa::kMatched, 0}) return {thread};
      if (!seen.insert(thread).second) continue;
      const auto& [test, next] = nfa_.state(thread.first);
      const RegexNode::Kind kind = test == nullptr ? kChoice : test->kind;
      std::optional<int32_t> condition = thread.second;
      if (thread.first == Nfa::kMatched || kind == kCharacter || (kind == kEnd && !at_end)) {
        reached.push_back(thread);
        continue;
      }
      if (kind == kAhead || kind == kNotAhead) {
        condition = conditions_.With(thread.second, Lookahead(*test, at_start));
      }
      if (!condition || (kind == kStart && !at_start)) continue;
      for (const int32_t state : next) pending.emplace_back(state, *condition);
    }
    std::ranges::sort(reached);
    return reached;
  }

  int32_t Lookahead(const RegexNode& node, bool at_start) {
    const auto [entry, added] = lookaheads_.try_emplace({&node, at_start});
    if (!added) return entry->second;
    std::optional<Automaton> rest =
        Determinizer(node.parts[0], AnyText(),
                     {.searches = false, .at_start = at_start, .negated = node.kind == kNotAhead},
                     budget_)
            .Run();
    too_complex_ |= !rest;
    return entry->second = conditions_.Add(std::move(rest).value_or(Automaton{}));
  }

  const Automaton& within_;
  const Options options_;
  WorkBudget& budget_;
  Nfa nfa_;
  const int32_t start_;
  Conditions conditions_;
  std::map<std::pair<const RegexNode*, bool>, int32_t> lookaheads_;
  bool too_complex_ = false;
};

Status CheckPatternSize(std::string_view pattern) {
  if (pattern.size() <= kMaxPatternBytes) return {};
  return Fail(ErrorCode::kUnsupported,
              fmt::format("is over the limit of {} bytes", kMaxPatternBytes));
}

}  // namespace

std::optional<Automaton> TextMatching(const RegexNode& regex, WorkBudget& budget,
                                      const Automaton& within) {
  return Determinizer(regex, within, {}, budget).Run();
}

Result<std::optional<Automaton>> TextMatching(std::string_view pattern, WorkBudget& budget,
                                              const Automaton& within) {
  if (const Status fits = CheckPatternSize(pattern); !fits) return Fail(fits.error());
  if (!budget.Spend(8 * std::ssize(pattern))) return std::nullopt;
  // A Unicode class has hundreds of ranges.
  for (size_t at = pattern.find('\\'); at < pattern.size() - 1; at = pattern.find('\\', at + 2)) {
    if (pattern[at + 1] == 'p' || pattern[at + 1] == 'P') budget.Spend(kStepsPerUnicodeClass);
  }
  return ParseRegex(pattern).map(
      [&](const RegexNode& regex) { return TextMatching(regex, budget, within); });
}

Result<std::string> AnchoredPattern(std::string_view pattern) {
  const std::string_view flags = pattern.starts_with("(?i)") ? "(?i)" : "";
  std::string anchored = fmt::format("{}^(?:{})$", flags, pattern.substr(flags.size()));
  // It is parsed alone, lest it close the group around it.
  return CheckPatternSize(anchored)
      .and_then([&] { return ParseRegex(pattern); })
      .map([&](const RegexNode&) { return std::move(anchored); });
}

}  // namespace kvkeep
