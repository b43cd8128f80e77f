// What a schema's grammar looks like to libllama's sampler, whose work grows with the parses that
// it follows at once. Alternatives that begin alike double those at each level of nesting, so a
// schema is measured before it is used.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "server/grammar/automaton.h"

namespace kvkeep {

inline constexpr int64_t kMaxGrammarWidth = 512;

// Shapes refer to each other by their indices in one list, and may do so in a circle.
struct Shape {
  enum class Kind { kScalar, kObject, kArray, kChoice };

  Kind kind = Kind::kScalar;
  int64_t own_width = 1;
  std::vector<int32_t> parts;  // Values of properties, items or alternatives.
  int64_t parses_of_part = 1;
  std::vector<int32_t> key_parts;  // A map's keys, of which all are parsed at once.
  // The keys that an object always begins with, whose values are its first `parts`.
  std::vector<std::string> leading_keys;
  bool has_other_keys = false;
  std::set<std::string> constants;  // All of a scalar's values, if it lists them.
};

// The shapes that a choice comes down to, none of them a choice; for any other, itself. Nothing if
// they are too many, as they are when a choice holds itself.
std::optional<std::vector<int32_t>> Alternatives(const std::vector<Shape>& shapes, int32_t id);

// The most stacks that the first shape can need. The error is a shape that can need more than
// kMaxGrammarWidth, or at which the budget ran out.
tl::expected<int64_t, int32_t> MeasureWidth(const std::vector<Shape>& shapes, WorkBudget& budget);

}  // namespace kvkeep
