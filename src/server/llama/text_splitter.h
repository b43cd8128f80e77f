// The steps of tokenising that come before words: added tokens, normalisation, and SentencePiece's
// leading space. They follow Hugging Face's `tokenizers`, as llama.cpp's do only in part. What a
// GGUF has no field for is read from the keys `tokenizer.kvkeep.*` of docs/internals/chat.md.
// Immutable; safe to use from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "kvkeep/token.h"
#include "server/llama/added_tokens.h"

struct llama_model;

namespace kvkeep {

// Normalisation sorts such characters, in time that grows with the square of their number.
inline constexpr int32_t kMaxCombiningCharacters = 256;

// Appends the tokens of a text that is normalised, and spells no added token.
using PlainEncoder = std::function<Status(std::string_view text, std::vector<Token>& tokens)>;

// Whether llama.cpp puts a space ahead of each text that it is given.
bool LlamaAddsSpace(const llama_model* model);

class TextSplitter {
 public:
  TextSplitter(const llama_model* model, bool encoder_is_llamas);

  // Appends to `tokens` the added ones of `text`, and has `encode` append those between.
  Status Split(std::string_view text, const ReservedTokens& reserved, const PlainEncoder& encode,
               std::vector<Token>& tokens) const;

  // llama.cpp takes some strings for control tokens in any vocabulary, such as Qwen's `</s>`.
  bool IsMistakenForControl(Token token) const;

 private:
  // Where a space is put ahead of the text between added tokens.
  enum class Prefix {
    kNever,
    kNormalizer,       // Everywhere, before normalised tokens are sought.
    kMetaspaceAlways,  // Wherever there is none.
    kMetaspaceFirst,   // At the start of the whole text, if there is none.
  };

  void AddTokens(const llama_model* model, bool encoder_is_llamas);
  Status Normalize(std::string_view text, std::string& normal) const;
  // For a part of `text` that lies between tokens of `raw_`.
  Status SplitNormalized(std::string_view text, size_t begin, size_t end,
                         const ReservedTokens& reserved, const PlainEncoder& encode,
                         std::vector<Token>& tokens) const;
  Status EncodeText(std::string_view text, bool is_first, const PlainEncoder& encode,
                    std::vector<Token>& tokens) const;

  bool composes_ = false;      // To NFC.
  bool marks_spaces_ = false;  // A space and U+2581 are the same, to `normalized_` too.
  Prefix prefix_ = Prefix::kNever;
  AddedTokens raw_;
  AddedTokens normalized_;  // Sought in the normalised text, by their normalised spelling.
  AddedTokens all_;         // As llama.cpp would find them, if it is shown the text.
  std::vector<Token> mistaken_;
};

}  // namespace kvkeep
