// Long-context retrieval: five-digit codes are planted at even depths in a text, and each is asked
// for at its end. The text is computed once, whatever the number of questions.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "kvkeep/executor.h"
#include "server/quality/formats.h"
#include "server/quality/text.h"

namespace kvkeep::quality {

using Tokenizer = std::function<Result<std::vector<Token>>(std::string_view)>;

struct Haystack {
  // A fact's sentence again, up to the end of its code.
  struct Question {
    std::vector<Token> tokens;
    int32_t answer_begin = 0;
  };

  int32_t max_tokens = 0;  // With the longest question.
  std::vector<Token> tokens;
  std::vector<Question> questions;
};

// Plants up to 16 facts, in no more than half of `max_tokens`. A short filler is repeated.
Result<Haystack> MakeHaystack(const Text& filler, int32_t max_tokens, const Tokenizer& tokenize);

struct Retrieval {
  int32_t facts = 0;
  int32_t found = 0;       // Those whose whole code greedy decoding gives.
  double probability = 0;  // Of the whole code, as a mean over the facts.
};

Result<Retrieval> Retrieve(Executor& executor, const Haystack& haystack, const Progress& progress);

}  // namespace kvkeep::quality
