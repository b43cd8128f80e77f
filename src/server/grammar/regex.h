// Compiles regular expressions to automata.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "kvkeep/result.h"
#include "server/grammar/automaton.h"
#include "server/grammar/regex_parser.h"

namespace kvkeep {

inline constexpr size_t kMaxPatternBytes = 4096;

// Accepts those texts of `within` in which `regex` finds a match. Nothing if that is too complex.
std::optional<Automaton> TextMatching(const RegexNode& regex, WorkBudget& budget,
                                      const Automaton& within = AnyText());

// The same, for a pattern that a client wrote. Its errors are ParseRegex's.
Result<std::optional<Automaton>> TextMatching(std::string_view pattern, WorkBudget& budget,
                                              const Automaton& within = AnyText());

// A pattern that finds a match only in a text of which `pattern` matches the whole. Its errors are
// ParseRegex's.
Result<std::string> AnchoredPattern(std::string_view pattern);

}  // namespace kvkeep
