#include "server/grammar/automaton.h"

#include <algorithm>
#include <map>
#include <utility>

#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxAutomatonStates = 8192;
constexpr int64_t kStepsPerEdge = 16;

std::vector<bool> CanAccept(const Automaton& automaton) {
  std::vector<std::vector<int32_t>> sources(automaton.states.size());
  std::vector<int32_t> pending;
  for (int32_t id = 0; id < std::ssize(automaton.states); ++id) {
    for (const auto& edge : automaton.states[id].edges) sources[edge.target].push_back(id);
    if (automaton.states[id].accepts) pending.push_back(id);
  }
  std::vector<bool> live(automaton.states.size());
  while (!pending.empty()) {
    const int32_t id = pending.back();
    pending.pop_back();
    if (live[id]) continue;
    live[id] = true;
    pending.insert(pending.end(), sources[id].begin(), sources[id].end());
  }
  return live;
}

// A reply that entered a dead end could never be finished.
Automaton WithoutDeadEnds(Automaton automaton) {
  const std::vector<bool> live = CanAccept(automaton);
  std::vector<int32_t> new_ids(live.size());
  Automaton kept;
  for (size_t id = 0; id < live.size(); ++id) {
    new_ids[id] = static_cast<int32_t>(kept.states.size());
    if (live[id]) kept.states.push_back(std::move(automaton.states[id]));
  }
  for (Automaton::State& state : kept.states) {
    std::erase_if(state.edges, [&](const Automaton::Edge& edge) { return !live[edge.target]; });
    for (Automaton::Edge& edge : state.edges) edge.target = new_ids[edge.target];
  }
  return kept;
}

}  // namespace

CharSet Normalize(CharSet ranges) {
  std::ranges::sort(ranges);
  CharSet set;
  for (const CharRange& range : ranges) {
    if (set.empty() || range.first > set.back().last + 1) set.push_back(range);
    set.back().last = std::max(set.back().last, range.last);
  }
  return set;
}

CharSet Complement(const CharSet& set) {
  CharSet others;
  char32_t next = 0;
  for (const auto [first, last] : set) {
    if (first > next) others.push_back({next, first - 1});
    next = last + 1;
  }
  if (next <= kLastCharacter) others.push_back({next, kLastCharacter});
  return others;
}

bool Contains(const CharSet& set, char32_t character) {
  const auto found = std::ranges::lower_bound(set, character, {}, &CharRange::last);
  return found != set.end() && found->first <= character;
}

std::optional<int32_t> Automaton::State::Next(char32_t character) const {
  const auto found = std::ranges::lower_bound(
      edges, character, {}, [](const Edge& edge) { return edge.characters.last; });
  if (found == edges.end() || found->characters.first > character) return std::nullopt;
  return found->target;
}

bool Automaton::Accepts(std::string_view valid_utf8) const {
  if (states.empty()) return false;
  std::optional<int32_t> state = 0;
  while (state && !valid_utf8.empty()) state = states[*state].Next(TakeCharacter(valid_utf8));
  return state && states[*state].accepts;
}

const Automaton& AnyValidText() {
  static const Automaton text = [] {
    WorkBudget budget(INT64_MAX);
    return TextOfLength(0, std::nullopt, budget).value();
  }();
  return text;
}

const Automaton& AnyText() {
  static const Automaton text = {{{.edges = {{{0, kLastCharacter}, 0}}, .accepts = true}}};
  return text;
}

std::optional<Automaton> Explore(StateKey start,
                                 const std::function<bool(const StateKey&, const AddEdge&)>& expand,
                                 WorkBudget& budget) {
  std::map<StateKey, int32_t> ids;
  std::vector<const StateKey*> keys = {&ids.emplace(std::move(start), 0).first->first};
  Automaton automaton;
  // Breadth first. A key gets its id when it is first met, and its state later.
  while (automaton.states.size() < keys.size()) {
    Automaton::State state;
    state.accepts = expand(*keys[automaton.states.size()], [&](CharRange range, StateKey target) {
      if (!budget.Spend(kStepsPerEdge + std::ssize(target))) return;
      // Surrogates keep edges of their own, since a grammar's calls are written as those.
      const bool may_join = !state.edges.empty() && range.first != 0xD800 && range.first != 0xE000;
      if (Automaton::Edge* last = may_join ? &state.edges.back() : nullptr;
          last != nullptr && last->characters.last + 1 == range.first &&
          *keys[last->target] == target) {
        last->characters.last = range.last;
        return;
      }
      const auto [entry, added] = ids.try_emplace(std::move(target), keys.size());
      if (added) keys.push_back(&entry->first);
      state.edges.push_back({range, entry->second});
    });
    if (!budget.Spend(1) || keys.size() > kMaxAutomatonStates) return std::nullopt;
    automaton.states.push_back(std::move(state));
  }
  return WithoutDeadEnds(std::move(automaton));
}

std::optional<Automaton> Intersect(const std::optional<Automaton>& one,
                                   const std::optional<Automaton>& other, WorkBudget& budget) {
  if (!one || !other) return std::nullopt;
  if (one->states.empty() || other->states.empty()) return Automaton{};
  const auto expand = [&](const StateKey& key, const AddEdge& add) {
    const Automaton::State& left = one->states[key[0]];
    const Automaton::State& right = other->states[key[1]];
    budget.Spend(std::ssize(left.edges) + std::ssize(right.edges));
    // Both lists are in order, so one pass finds every overlap.
    auto a = left.edges.begin();
    auto b = right.edges.begin();
    while (a != left.edges.end() && b != right.edges.end()) {
      const CharRange both{std::max(a->characters.first, b->characters.first),
                           std::min(a->characters.last, b->characters.last)};
      if (both.first <= both.last) add(both, {a->target, b->target});
      ++(a->characters.last == both.last ? a : b);
    }
    return left.accepts && right.accepts;
  };
  return Explore({0, 0}, expand, budget);
}

// Moore's way: states are in one class until their edges lead to different classes.
Automaton Minimize(const Automaton& automaton) {
  std::vector<int32_t> classes(automaton.states.size());
  std::vector<int32_t> members;  // One of each class.
  for (size_t before = 0;; before = members.size()) {
    std::map<StateKey, int32_t> by_edges;
    std::vector<int32_t> refined;
    members.clear();
    for (const Automaton::State& state : automaton.states) {
      StateKey edges = {state.accepts ? 1 : 0};
      for (const auto& [characters, target] : state.edges) {
        const auto first = static_cast<int32_t>(characters.first);
        if (edges.size() == 1 || edges.back() + 1 != first || edges.end()[-3] != classes[target]) {
          edges.insert(edges.end(), {classes[target], first, 0});
        }
        edges.back() = static_cast<int32_t>(characters.last);
      }
      const auto [entry, added] = by_edges.try_emplace(std::move(edges), members.size());
      if (added) members.push_back(static_cast<int32_t>(refined.size()));
      refined.push_back(entry->second);
    }
    classes = std::move(refined);
    if (members.size() == before) break;
  }
  const auto expand = [&](const StateKey& key, const AddEdge& add) {
    const Automaton::State& state = automaton.states[members[key[0]]];
    for (const auto& [characters, target] : state.edges) add(characters, {classes[target]});
    return state.accepts;
  };
  WorkBudget budget(INT64_MAX);
  return Explore({0}, expand, budget).value();
}

std::optional<Automaton> TextOfLength(int64_t min, std::optional<int64_t> max, WorkBudget& budget) {
  const auto expand = [&](const StateKey& key, const AddEdge& add) {
    const int32_t length = key[0];
    if (length != max) {
      const StateKey next = {max || length < min ? length + 1 : length};
      // The surrogates between these are not characters.
      add({0, 0xD7FF}, next);
      add({0xE000, kLastCharacter}, next);
    }
    return length >= min;
  };
  return Explore({0}, expand, budget);
}

}  // namespace kvkeep
