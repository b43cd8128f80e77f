// Reads the regular expressions of JSON Schema (ECMA-262), and what Python's and Rust's add to them
// for anchors and case.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "server/grammar/automaton.h"

namespace kvkeep {

struct RegexNode {
  enum class Kind { kSequence, kChoice, kCharacter, kRepeat, kStart, kEnd, kAhead, kNotAhead };

  Kind kind = Kind::kSequence;
  std::vector<RegexNode> parts;  // One, for kRepeat and for a lookahead.
  CharSet characters;
  int32_t min = 0;
  std::optional<int32_t> max;
};

// `pattern` is valid UTF-8. An error's message follows its name, as in "has a lookbehind".
Result<RegexNode> ParseRegex(std::string_view pattern);

}  // namespace kvkeep
