// The pre-tokenizer of Mistral's Tekken and OpenAI's o200k, in which a word ends where a capital
// follows a small letter. llama.cpp's version of their pattern knows case only in ASCII, and cuts
// words at combining marks, so Hindi or Thai would get tokens that the model was never shown.
#pragma once

#include <cstddef>
#include <string_view>

namespace kvkeep {

struct CasedWords {
  int max_digits = 1;               // In one word.
  bool keeps_contractions = false;  // "it's" is one word.

  // The bytes of the first word of `text`, which must not be empty. To split a whole text takes
  // linear time. Bytes that are not UTF-8 count as signs.
  size_t FirstWordBytes(std::string_view text) const;
};

}  // namespace kvkeep
