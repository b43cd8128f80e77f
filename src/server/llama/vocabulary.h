// A model's tokenizer and chat template. Immutable; safe to use from any thread.
#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "kvkeep/token.h"
#include "server/llama/text_splitter.h"

struct llama_model;
struct llama_vocab;

namespace kvkeep {

// The longest stretch of text that is all white space, or has none, that can be tokenized.
inline constexpr size_t kMaxUnbrokenTextBytes = size_t{256} * 1024;

// llama.cpp's names for pre-tokenizers in whose patterns a space only ever follows white space, and
// which look neither back nor past the next character.
inline constexpr std::array<std::string_view, 8> kWordwisePreTokenizers = {
    "gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "gpt-4o", "tekken", "deepseek-v3"};

class BytePairEncoder;

class Vocabulary {
 public:
  // Borrows `model`. With no `encoder`, llama.cpp cuts the words and merges them.
  explicit Vocabulary(const llama_model* model,
                      std::shared_ptr<const BytePairEncoder> encoder = nullptr);

  int32_t size() const;

  // The text of added tokens is read as those tokens. `add_special` adds what the model expects
  // around a plain prompt, such as BOS; rendered chat templates bring their own.
  Result<std::vector<Token>> Tokenize(std::string_view text, bool add_special) const;
  // The same, but for `reserved` ones. `encode` must give what EncodePlain does.
  Result<std::vector<Token>> Tokenize(std::string_view text, bool add_special,
                                      const ReservedTokens& reserved,
                                      const PlainEncoder& encode) const;
  // The last step of tokenising, as a PlainEncoder. It fails soon after `stop` is requested.
  Status EncodePlain(std::string_view text, std::vector<Token>& tokens,
                     const std::stop_token& stop = {}) const;

  // The bytes of one token, which need not be whole UTF-8. Control tokens give their text, and
  // ids outside the vocabulary give none.
  std::string Piece(Token token) const;

  bool IsControl(Token token) const;
  bool IsUnknown(Token token) const;  // It stands for text that has no token.
  // Whether its text is picked out before the rest is tokenised.
  bool IsMatchedWhole(Token token) const;
  bool EndsGeneration(Token token) const;

  // Whether, but for tokens that span the place, text before a single space has no bearing on the
  // tokens from there on, nor the reverse. False if that is not known.
  bool ReadsWordsApart() const { return reads_words_apart_; }

  std::string bos_text() const;  // Empty if the model has none.
  std::string eos_text() const;
  // The default one, unless it is named.
  std::optional<std::string> chat_template(const char* name = nullptr) const;

  const llama_vocab* vocab() const { return vocab_; }

 private:
  // Whether the tokens of `text` are those of its two parts.
  bool MayCut(std::string_view text, size_t at) const;
  Status EncodeChunk(std::string_view text, std::vector<Token>& tokens) const;

  const llama_model* model_;
  const llama_vocab* vocab_;
  std::shared_ptr<const TextSplitter> splitter_;
  std::shared_ptr<const BytePairEncoder> encoder_;
  bool is_sentencepiece_;
  bool adds_space_;
  bool reads_words_apart_;
  // For SentencePiece. [first * 256 + second]: whether some token has the two bytes side by side.
  std::bitset<size_t{256} * 256> joined_bytes_;
};

// A GGUF model's tokenizer and chat template, loaded without its weights.
struct VocabularyFile {
  std::shared_ptr<const llama_model> model;  // Which `vocabulary` borrows.
  Vocabulary vocabulary;
  int32_t trained_context = 0;  // In tokens.
  bool has_state = false;       // It has recurrent layers.
};

// It takes models that kvkeep cannot serve, too.
Result<VocabularyFile> LoadVocabulary(const std::filesystem::path& gguf);

}  // namespace kvkeep
