// The tokens that are picked out of a text by their spelling, before the rest is cut into words and
// merged. They are matched as Hugging Face's `tokenizers` does it: the leftmost first, and of those
// the longest. A search takes linear time, where llama.cpp's is quadratic in the matches.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kvkeep/token.h"

namespace kvkeep {

// Tokens whose spelling is plain text, except where a chat template wrote it. By default, none.
struct ReservedTokens {
  std::span<const Token> tokens;   // Sorted.
  std::span<const size_t> starts;  // Sorted: the offsets in the text at which they count.
};

struct AddedToken {
  Token token = 0;
  std::string spelling;
  bool lstrip = false;         // It takes in the white space before it.
  bool rstrip = false;         // And after it.
  bool single_word = false;    // It does not count as a part of a longer word.
  bool spares_spaces = false;  // In its text they stand for U+2581, which is not white space.
};

class AddedTokens {
 public:
  struct Match {
    Token token = 0;
    size_t begin = 0;  // With the white space that it takes in.
    size_t end = 0;
  };

  void Add(AddedToken added);
  bool empty() const { return tokens_.empty(); }

  // The first in `text` that begins at `from` or later.
  std::optional<Match> Find(std::string_view text, size_t from,
                            const ReservedTokens& reserved) const;

  // Sorted offsets at which to cut `text`, so that no part has a spelling of several characters.
  std::vector<size_t> CutsWithinSpellings(std::string_view text) const;

 private:
  // Visits those that begin at `at`, the shortest first.
  template <typename Visit>
  void EachAt(std::string_view text, size_t at, Visit visit) const;

  std::vector<AddedToken> tokens_;
  // A trie of the spellings, whose root is node 0.
  std::array<bool, 256> begins_{};                // [first byte]
  std::unordered_map<uint64_t, uint32_t> edges_;  // By node * 256 + byte.
  std::vector<int32_t> ends_{-1};                 // [node]: an index of `tokens_`, or -1.
};

// Whether a letter or digit ends at `at`, and white space or a sign other than an apostrophe
// follows. The common pre-tokenizers all cut there.
bool EndsWord(std::string_view text, size_t at);

}  // namespace kvkeep
