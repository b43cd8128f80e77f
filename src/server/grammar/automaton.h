// Deterministic automata over characters. A grammar that is written from one has a single parse of
// any text, which keeps libllama's grammar sampler quick.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace kvkeep {

struct CharRange {
  char32_t first = 0;
  char32_t last = 0;

  auto operator<=>(const CharRange&) const = default;
};

using CharSet = std::vector<CharRange>;  // In order, and disjoint.

inline constexpr char32_t kLastCharacter = 0x10FFFF;

// Sorts ranges and joins those that touch.
CharSet Normalize(CharSet ranges);
CharSet Complement(const CharSet& set);

// Bounds the time that compiling one request's schemas may take.
class WorkBudget {
 public:
  explicit WorkBudget(int64_t steps) : steps_(steps) {}

  bool Spend(int64_t steps) { return (steps_ -= steps) >= 0; }

 private:
  int64_t steps_;
};

struct Automaton {
  struct Edge {
    CharRange characters;
    int32_t target = 0;
  };

  struct State {
    std::vector<Edge> edges;  // In order, and disjoint.
    bool accepts = false;
  };

  // The first is the start, and each can reach one that accepts. Empty if no text is accepted.
  std::vector<State> states;
};

// Names a state of an automaton that is being built.
using StateKey = std::vector<int32_t>;
using AddEdge = std::function<void(CharRange, StateKey)>;

// `expand` adds a state's edges, in order, and returns whether it accepts. Like all that build
// automata, this gives nothing if the result would be too large or the budget runs out.
std::optional<Automaton> Explore(StateKey start,
                                 const std::function<bool(const StateKey&, const AddEdge&)>& expand,
                                 WorkBudget& budget);

// Accepts what both do.
std::optional<Automaton> Intersect(const std::optional<Automaton>& one,
                                   const std::optional<Automaton>& other, WorkBudget& budget);

// Accepts valid Unicode of `min` to `max` characters.
std::optional<Automaton> TextOfLength(int64_t min, std::optional<int64_t> max, WorkBudget& budget);

}  // namespace kvkeep
