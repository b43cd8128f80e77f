// Reads a client's grammar, in the GBNF of llama.cpp and XGrammar, into regular expressions that
// may call each other.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "server/grammar/regex.h"

namespace kvkeep {

// The surrogates are not characters, so each stands for a call of the rule with its index.
inline constexpr CharRange kRuleCalls = {0xD800, 0xDFFF};

RegexNode CallOf(size_t rule);
std::optional<size_t> RuleCalledBy(const RegexNode& node);

struct GrammarRule {
  std::string name;
  RegexNode body;
};

// The first is `root`. `text` is valid UTF-8. An error's message follows the grammar's name.
Result<std::vector<GrammarRule>> ReadGbnf(std::string_view text);

}  // namespace kvkeep
