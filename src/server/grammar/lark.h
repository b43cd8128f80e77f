// Reads grammars in Lark's syntax, as OpenAI's custom tools have them.
#pragma once

#include <string>
#include <string_view>

#include "kvkeep/result.h"

namespace kvkeep {

// A regular expression for the whole of the rule `start`, with no anchors. A grammar that recurs
// has none. An error's message follows the grammar's name, as in "has no rule 'start'".
Result<std::string> PatternOfLark(std::string_view grammar);

}  // namespace kvkeep
