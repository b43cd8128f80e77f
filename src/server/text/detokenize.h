// From tokens back to the text that they were made of.
#pragma once

#include <span>
#include <string>

#include "kvkeep/result.h"
#include "server/llama/vocabulary.h"

namespace kvkeep {

// Valid UTF-8, with control tokens spelt out, and without the space that a tokenizer puts before a
// text. It fails for a text that is longer than a request may be.
Result<std::string> Detokenize(const Vocabulary& vocabulary, std::span<const Token> tokens);

}  // namespace kvkeep
