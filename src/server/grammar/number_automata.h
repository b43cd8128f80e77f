// The automata of JSON Schema's limits on numbers. Each reads a number with no exponent.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/grammar/automaton.h"

namespace kvkeep {

struct NumberBound {
  std::string decimal;  // With no exponent, like all the numbers here.
  bool is_upper = false;
  bool exclusive = false;
};

struct NumberLimits {
  bool integer = false;
  std::vector<NumberBound> bounds;
  std::optional<std::string> multiple_of;  // Above 0.
};

// Leaves out numbers with more digits than a 64-bit reader keeps, which it might round past a
// bound.
std::optional<Automaton> NumberWithin(const NumberLimits& limits, WorkBudget& budget);

}  // namespace kvkeep
