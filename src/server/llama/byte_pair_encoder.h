// Byte-level BPE, for the vocabularies whose words llama.cpp cuts wrongly (cased_words.h). It has
// no way to be given words that are already cut. Immutable; safe to use from any thread.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kvkeep/result.h"
#include "kvkeep/token.h"
#include "server/llama/cased_words.h"

struct llama_model;

namespace kvkeep {

class BytePairEncoder {
 public:
  // Null for any other vocabulary. Borrows `model`, and reads the merges, which llama.cpp does not
  // give out, from its first `file`.
  static Result<std::shared_ptr<const BytePairEncoder>> Read(const llama_model* model,
                                                             const std::filesystem::path& file);

  // Appends ordinary tokens only.
  void Encode(std::string_view text, std::vector<Token>& tokens) const;

 private:
  struct Merge {
    uint64_t pair = 0;  // The left token in the upper half.
    int32_t rank = 0;   // The lowest merges first.
    Token merged = 0;
  };

  BytePairEncoder(const llama_model* model, CasedWords words, bool ignores_merges);

  Token Find(std::string_view spelling) const;  // Negative if there is none.
  void AddMerge(std::string_view spellings);
  const Merge* FindMerge(Token left, Token right) const;
  void EncodeWord(std::string_view word, std::vector<Token>& tokens) const;

  CasedWords words_;
  bool ignores_merges_;                     // A word that is a token is taken whole.
  std::array<std::string, 256> spellings_;  // [byte]: the character that stands for it.
  std::array<Token, 256> byte_tokens_{};
  std::unordered_map<std::string_view, Token> tokens_;
  std::vector<Merge> merges_;  // Sorted by pair.
};

}  // namespace kvkeep
