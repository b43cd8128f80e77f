// Deterministic automata over characters. A grammar that is written from one has a single parse of
// any text, which keeps libllama's grammar sampler quick.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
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
bool Contains(const CharSet& set, char32_t character);

// Bounds the time that compiling one request's schemas may take.
class WorkBudget {
 public:
  explicit WorkBudget(int64_t steps) : steps_(steps) {}

  bool Spend(int64_t steps) { return (steps_ -= steps) >= 0; }

 private:
  int64_t steps_;
};

// Kept apart, so that a pattern that is passed over leaves enough for the rest.
struct SchemaBudgets {
  WorkBudget automata;
  WorkBudget structure;
};

struct Automaton {
  struct Edge {
    CharRange characters;
    int32_t target = 0;
  };

  struct State {
    std::vector<Edge> edges;  // In order, and disjoint.
    bool accepts = false;

    std::optional<int32_t> Next(char32_t character) const;
  };

  bool Accepts(std::string_view valid_utf8) const;

  // The first is the start, and each can reach one that accepts. Empty if no text is accepted.
  std::vector<State> states;
};

// Accepts valid Unicode.
const Automaton& AnyValidText();
// Accepts any code points, even surrogates.
const Automaton& AnyText();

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

// The same texts with the fewest states. Its time is that of a pass over the edges for each
// character of the longest path that tells two states apart, so it is not for a client's automata.
Automaton Minimize(const Automaton& automaton);

// Accepts valid Unicode of `min` to `max` characters.
std::optional<Automaton> TextOfLength(int64_t min, std::optional<int64_t> max, WorkBudget& budget);

}  // namespace kvkeep
