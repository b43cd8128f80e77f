// Compiles a client's grammar into automata, one for each rule that nests in itself.
//
// libllama follows every parse of a text, and a grammar of a few bytes can have exponentially many.
// So whatever is regular becomes deterministic, however it was written, and the rest is taken only
// if the next character tells where a nested rule begins and ends. A text then has one parse.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "kvkeep/result.h"
#include "server/grammar/gbnf_reader.h"

namespace kvkeep {

struct RuleAutomata {
  // Their edges may be kRuleCalls. None is empty.
  Automaton root;
  std::map<size_t, Automaton> called;  // By rule. None accepts the empty text.
  int64_t width = 1;                   // As GbnfTerm's.
};

// The rules of which an edge calls one. None if it reads a character.
std::vector<size_t> CallsOf(const Automaton::Edge& edge);

// An error's message follows the grammar's name.
Result<RuleAutomata> CompileRules(std::vector<GrammarRule> rules, WorkBudget& budget);

}  // namespace kvkeep
