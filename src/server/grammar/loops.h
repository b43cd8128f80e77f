// Bounds the length of what an automaton accepts, without a state for each length. A grammar can
// count how often it goes round a loop in a few rules, however large the count.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "server/grammar/automaton.h"

namespace kvkeep {

// None of its automata has a cycle, and they may have states that nothing leads to.
struct LoopedAutomaton {
  Automaton once;
  // One round of the loop that may be taken on coming to a state of `once`.
  std::map<int32_t, Automaton> loops;

  // The most rounds of every loop that keep a text within `length`. Nothing if it can be longer
  // with none.
  std::optional<int64_t> RoundsWithin(int64_t length) const;
};

// Nothing unless each loop is entered at one state, and holds no other. `automaton` is not empty.
std::optional<LoopedAutomaton> SplitLoops(const Automaton& automaton);

// Those in a loop or after one. To count characters exactly, each needs a copy for every length.
int64_t CountLoopingStates(const Automaton& automaton);

}  // namespace kvkeep
