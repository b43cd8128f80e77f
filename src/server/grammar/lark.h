// Reads grammars in Lark's syntax, as OpenAI's custom tools and vLLM have them. A grammar is valid
// UTF-8.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "server/grammar/gbnf_reader.h"

namespace kvkeep {

// A regular expression for the whole of the rule `start`, with no anchors. A grammar that recurs
// has none. An error's message follows the grammar's name, as in "has no rule 'start'".
Result<std::string> PatternOfLark(std::string_view grammar);

// The same text as the first of some rules, the others being those that recur. Its patterns may
// have no anchor and no lookahead.
Result<std::vector<GrammarRule>> RulesOfLark(std::string_view grammar);

}  // namespace kvkeep
