// Reads the regular expressions of JSON Schema (ECMA-262), as far as an automaton can match them.
#pragma once

#include <cstdint>
#include <optional>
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

// `pattern` is valid UTF-8. An error's message follows the pattern's name, as in "has a
// lookaround".
Result<RegexNode> ParseRegex(std::string_view pattern);

}  // namespace kvkeep
