// Turns what a client says of a reply's whole text, which need not be JSON, into GBNF.
#pragma once

#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "server/grammar/gbnf.h"

namespace kvkeep {

struct TextForm {
  enum class Kind { kChoice, kRegex, kGrammar };

  Kind kind = Kind::kChoice;
  std::string path;                // What errors call it.
  std::vector<std::string> texts;  // Valid UTF-8. The choices, or the one regex or grammar.
};

Result<GbnfTerm> AddTextForm(const TextForm& form, Gbnf& gbnf);

}  // namespace kvkeep
