// Gives exactly what Vocabulary::Tokenize does, but has llama.cpp tokenise each distinct word only
// once. A word here is the text between two cuts that no token, and no match of the pre-tokenizer,
// can span. Immutable; safe to use from any thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "server/llama/vocabulary.h"

namespace kvkeep {

// SipHash under a key of this process's, since clients choose the words.
struct WordHash {
  using is_transparent = void;
  size_t operator()(std::string_view word) const;
};

// The words of earlier texts. How long a text takes shows which of its words are here, so those who
// must not learn of each other's prompts must not share one. Thread-safe.
class WordMemo {
 public:
  // It starts afresh when it is full.
  explicit WordMemo(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  // False if the word is not here.
  bool Find(std::string_view word, std::vector<Token>& tokens) const;
  void Add(std::string_view word, std::span<const Token> tokens);
  int64_t bytes() const;

 private:
  const int64_t capacity_bytes_;
  mutable std::mutex mutex_;
  std::unordered_map<std::string, std::vector<Token>, WordHash, std::equal_to<>> words_;
  int64_t bytes_ = 0;
};

class WordTokenizer {
 public:
  // Borrows `vocabulary`.
  explicit WordTokenizer(const Vocabulary& vocabulary);

  // `memo` may be null. It fails soon after `stop` is requested.
  Result<std::vector<Token>> Tokenize(std::string_view text, bool add_special, WordMemo* memo,
                                      const ReservedTokens& reserved = {},
                                      const std::stop_token& stop = {}) const;

 private:
  Status EncodeWords(std::string_view text, WordMemo& memo, const std::stop_token& stop,
                     std::vector<Token>& tokens) const;
  // The offsets of the spaces before which `text` may be cut.
  std::vector<size_t> Cuts(std::string_view text) const;
  // The same places in a text's tokens. Nothing if one is inside a token.
  std::optional<std::vector<size_t>> Cuts(std::span<const Token> tokens) const;

  const Vocabulary& vocabulary_;
  std::array<bool, 256> may_end_{};    // [byte before the space]
  std::array<bool, 256> may_begin_{};  // [byte after it]
};

}  // namespace kvkeep
