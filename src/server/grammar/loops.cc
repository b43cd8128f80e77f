#include "server/grammar/loops.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

constexpr size_t kMaxLoops = 16;

struct DepthFirst {
  std::vector<int32_t> order;  // Each state is after those that it leads to, unless by a loop.
  std::set<int32_t> heads;     // Where loops lead back to.
};

DepthFirst Search(const Automaton& automaton, int32_t start = 0) {
  enum class Mark { kNew, kOpen, kDone };
  std::vector<Mark> marks(automaton.states.size());
  std::vector<std::pair<int32_t, size_t>> path = {{start, 0}};  // With the next edge to follow.
  marks[start] = Mark::kOpen;
  DepthFirst found;
  while (!path.empty()) {
    auto& [id, edge] = path.back();
    if (edge == automaton.states[id].edges.size()) {
      marks[id] = Mark::kDone;
      found.order.push_back(id);
      path.pop_back();
      continue;
    }
    const int32_t target = automaton.states[id].edges[edge++].target;
    if (marks[target] == Mark::kOpen) found.heads.insert(target);
    if (marks[target] != Mark::kNew) continue;
    marks[target] = Mark::kOpen;
    path.emplace_back(target, 0);
  }
  return found;
}

// `extra` is what some states add. The automaton has no cycle.
int64_t LongestText(const Automaton& automaton, const std::vector<int32_t>& order,
                    const std::map<int32_t, int64_t>& extra = {}) {
  std::vector<int64_t> longest(automaton.states.size());
  for (const int32_t id : order) {
    for (const auto& edge : automaton.states[id].edges) {
      longest[id] = std::max(longest[id], 1 + longest[edge.target]);
    }
    if (const auto found = extra.find(id); found != extra.end()) longest[id] += found->second;
  }
  return longest[0];
}

// Each state's place in the loop at `head`, which is first, or -1. Nothing if there is another loop
// in it, or another way into it.
std::optional<std::vector<int32_t>> PlacesInLoop(const Automaton& automaton, int32_t head) {
  const DepthFirst from_head = Search(automaton, head);
  std::vector<int32_t> places(automaton.states.size(), -1);
  int32_t count = 0;
  places[head] = count++;
  const auto leads_in = [&](const Automaton::Edge& edge) { return places[edge.target] >= 0; };
  for (const int32_t id : from_head.order) {
    if (id == head || std::ranges::none_of(automaton.states[id].edges, leads_in)) continue;
    if (id == 0 || from_head.heads.contains(id)) return std::nullopt;
    places[id] = count++;
  }
  for (size_t id = 0; id < places.size(); ++id) {
    for (const auto& edge : automaton.states[id].edges) {
      if (places[id] < 0 && places[edge.target] > 0) return std::nullopt;
    }
  }
  return places;
}

// Moves the edges that lead back to the head into an automaton of their own.
Automaton TakeLoop(Automaton& automaton, const std::vector<int32_t>& places) {
  const int32_t end = std::ranges::max(places) + 1;
  Automaton loop{std::vector<Automaton::State>(end + 1)};
  loop.states[end].accepts = true;
  for (size_t id = 0; id < places.size(); ++id) {
    if (places[id] < 0) continue;
    std::vector<Automaton::Edge>& edges = automaton.states[id].edges;
    for (const auto& [characters, target] : edges) {
      const int32_t place = places[target] == 0 ? end : places[target];
      if (place > 0) loop.states[places[id]].edges.push_back({characters, place});
    }
    std::erase_if(edges, [&](const Automaton::Edge& edge) { return places[edge.target] == 0; });
  }
  return loop;
}

}  // namespace

std::optional<int64_t> LoopedAutomaton::RoundsWithin(int64_t length) const {
  const std::vector<int32_t> order = Search(once).order;
  std::map<int32_t, int64_t> round_lengths;
  for (const auto& [head, loop] : loops)
    round_lengths[head] = LongestText(loop, Search(loop).order);
  const auto fits = [&](int64_t rounds) {
    std::map<int32_t, int64_t> extra = round_lengths;
    for (auto& [head, characters] : extra) characters *= rounds;
    return LongestText(once, order, extra) <= length;
  };
  if (!fits(0)) return std::nullopt;
  const auto counts = std::views::iota(0, static_cast<int32_t>(length) + 1);
  return std::ranges::partition_point(counts, fits) - counts.begin() - 1;
}

std::optional<LoopedAutomaton> SplitLoops(const Automaton& automaton) {
  const std::set<int32_t> heads = Search(automaton).heads;
  if (heads.size() > kMaxLoops) return std::nullopt;
  LoopedAutomaton looped{automaton};
  for (const int32_t head : heads) {
    const std::optional<std::vector<int32_t>> places = PlacesInLoop(automaton, head);
    if (!places) return std::nullopt;
    looped.loops[head] = TakeLoop(looped.once, *places);
  }
  // Some states led only back to their head.
  std::vector<Automaton::State>& states = looped.once.states;
  for (const int32_t id : Search(looped.once).order) {
    std::erase_if(states[id].edges, [&](const Automaton::Edge& edge) {
      return states[edge.target].edges.empty() && !states[edge.target].accepts;
    });
  }
  return looped;
}

int64_t CountLoopingStates(const Automaton& automaton) {
  const DepthFirst found = Search(automaton);
  std::vector<bool> looping(automaton.states.size());
  for (const int32_t id : std::views::reverse(found.order)) {
    if (found.heads.contains(id)) looping[id] = true;
    if (!looping[id]) continue;
    for (const auto& edge : automaton.states[id].edges) looping[edge.target] = true;
  }
  return std::ranges::count(looping, true);
}

}  // namespace kvkeep
