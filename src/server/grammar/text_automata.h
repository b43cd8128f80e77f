// The automata of JSON Schema's `pattern` and `format`.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/grammar/automaton.h"
#include "server/grammar/regex_syntax.h"

namespace kvkeep {

// Accepts the texts in which `regex` finds a match.
std::optional<Automaton> TextMatching(const RegexNode& regex, WorkBudget& budget);

// A pattern whose matches are all valid in the format, if it is a known one.
std::optional<std::string> PatternOfFormat(std::string_view format);

}  // namespace kvkeep
