// Compiles the regular expressions of JSON Schema (ECMA-262), as far as an automaton can match
// them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "server/grammar/automaton.h"

namespace kvkeep {

struct RegexNode {
  enum class Kind { kSequence, kChoice, kCharacter, kRepeat, kStart, kEnd };

  Kind kind = Kind::kSequence;
  std::vector<RegexNode> parts;  // One, for kRepeat.
  CharSet characters;
  int32_t min = 0;
  std::optional<int32_t> max;
};

// Accepts the texts in which `pattern`, which is valid UTF-8, finds a match. Nothing if that is too
// complex. An error's message follows the pattern's name, as in "has a lookaround".
Result<std::optional<Automaton>> TextMatching(std::string_view pattern, WorkBudget& budget);

std::optional<Automaton> TextMatching(const RegexNode& regex, WorkBudget& budget);

// A pattern whose matches are all valid in JSON Schema's `format`, if it is a known one.
std::optional<std::string> PatternOfFormat(std::string_view format);

}  // namespace kvkeep
