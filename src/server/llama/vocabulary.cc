#include "server/llama/vocabulary.h"

#include <fmt/format.h>
#include <llama.h>
#include <pthread.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <limits>
#include <string>
#include <utility>

#include "server/llama/byte_pair_encoder.h"
#include "server/llama/model_file.h"
#include "server/llama/runtime.h"

namespace kvkeep {
namespace {

// Many of llama.cpp's pre-tokenizers run on std::regex, which recurses for each character of a
// match. A match spans at most a run of white space and a run of other characters.
constexpr size_t kStackBytesPerRunByte = 2048;
constexpr size_t kRunBytesForAnyStack = 512;
// llama.cpp gets about this much at once. It cannot be interrupted, and its SentencePiece copies
// all earlier tokens for each character that has none of its own.
constexpr size_t kChunkBytes = 4096;
// No character, so SentencePiece joins it to nothing, and gives the token of that byte.
constexpr char kStrayByte = '\x80';

size_t LongestRun(std::string_view text) {
  constexpr std::string_view kAsciiSpace = " \t\n\v\f\r";
  // Every byte of the UTF-8 of Unicode's other white space.
  constexpr std::string_view kInWideSpace =
      "\x80\x81\x82\x83\x84\x85\x86\x87\x88\x89\x8A\x9A\x9F\xA0\xA8\xA9\xAF\xC2\xE1\xE2\xE3";
  size_t longest = 0;
  size_t with_space = 0;
  size_t without_space = 0;
  for (const char byte : text) {
    const bool is_space = kAsciiSpace.find(byte) != std::string_view::npos;
    const bool may_be_space = is_space || kInWideSpace.find(byte) != std::string_view::npos;
    with_space = may_be_space ? with_space + 1 : 0;
    without_space = is_space ? 0 : without_space + 1;
    longest = std::max({longest, with_space, without_space});
  }
  return longest;
}

Status RunWithStack(size_t stack_bytes, std::function<void()> work) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_bytes);
  const auto start = [](void* argument) -> void* {
    (*static_cast<std::function<void()>*>(argument))();
    return nullptr;
  };
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, start, &work);
  pthread_attr_destroy(&attributes);
  if (error != 0) return Fail(ErrorCode::kOverloaded, "no memory is left to tokenize the text");
  pthread_join(thread, nullptr);
  return {};
}

Result<std::vector<Token>> TokenizeHere(const llama_vocab* vocab, std::string_view text) {
  std::vector<Token> tokens(text.size() + 1);
  const auto fill = [&] {
    return llama_tokenize(vocab, text.data(), text.size(), tokens.data(), tokens.size(),
                          /*add_special=*/false, /*parse_special=*/false);
  };
  const Status status = CallLlama(ErrorCode::kInvalidArgument, [&] {
    int32_t count = fill();
    if (count < 0) {  // Normalisation made more tokens than there were bytes.
      tokens.resize(-int64_t{count});
      count = fill();
    }
    tokens.resize(count);
    return true;
  });
  // llama.cpp's reason is left out, since it may quote the text.
  if (!status) return Fail(status.error().code, "the model's tokenizer cannot encode this text");
  return tokens;
}

Result<std::vector<Token>> TokenizeWithPatterns(const llama_vocab* vocab, std::string_view text) {
  const size_t run = LongestRun(text);
  if (run <= kRunBytesForAnyStack) return TokenizeHere(vocab, text);
  Result<std::vector<Token>> tokens;
  return RunWithStack(run * kStackBytesPerRunByte, [&] { tokens = TokenizeHere(vocab, text); })
      .and_then([&] { return std::move(tokens); });
}

// llama.cpp puts a space ahead of the text, which must stand for the text's own or be taken off.
Result<std::vector<Token>> TokenizeDespiteSpace(const llama_vocab* vocab, std::string_view text) {
  if (text.size() > 1 && text.front() == ' ') return TokenizeHere(vocab, text.substr(1));
  return TokenizeHere(vocab, kStrayByte + std::string(text)).map([&](std::vector<Token> tokens) {
    const size_t ahead = TokenizeHere(vocab, {&kStrayByte, 1})->size();
    tokens.erase(tokens.begin(), tokens.begin() + ahead);
    return tokens;
  });
}

size_t BytePair(char first, char second) {
  return size_t{static_cast<uint8_t>(first)} * 256 + static_cast<uint8_t>(second);
}

}  // namespace

Vocabulary::Vocabulary(const llama_model* model, std::shared_ptr<const BytePairEncoder> encoder)
    : model_(model),
      vocab_(llama_model_get_vocab(model)),
      splitter_(std::make_shared<TextSplitter>(model, /*encoder_is_llamas=*/encoder == nullptr)),
      encoder_(std::move(encoder)),
      is_sentencepiece_(llama_vocab_type(vocab_) == LLAMA_VOCAB_TYPE_SPM),
      adds_space_(LlamaAddsSpace(model)),
      reads_words_apart_(
          is_sentencepiece_ ||  // It has no pre-tokenizer.
          (MetadataValue(model, "tokenizer.ggml.model") == "gpt2" &&
           std::ranges::count(kWordwisePreTokenizers,
                              MetadataValue(model, "tokenizer.ggml.pre").value_or("")) > 0)) {
  for (Token token = 0; is_sentencepiece_ && token < size(); ++token) {
    const std::string_view text = llama_vocab_get_text(vocab_, token);
    for (size_t i = 1; i < text.size(); ++i) joined_bytes_.set(BytePair(text[i - 1], text[i]));
  }
}

int32_t Vocabulary::size() const { return llama_vocab_n_tokens(vocab_); }

Result<std::vector<Token>> Vocabulary::Tokenize(std::string_view text, bool add_special) const {
  return Tokenize(text, add_special, {},
                  [this](std::string_view plain, std::vector<Token>& tokens) {
                    return EncodePlain(plain, tokens);
                  });
}

Result<std::vector<Token>> Vocabulary::Tokenize(std::string_view text, bool add_special,
                                                const ReservedTokens& reserved,
                                                const PlainEncoder& encode) const {
  if (text.size() > std::numeric_limits<int32_t>::max() / 4) {
    return Fail(ErrorCode::kInvalidArgument, "the text is longer than 512 MiB");
  }
  std::vector<Token> tokens;
  const auto add = [&](bool wanted, Token token) {
    if (add_special && wanted && token != LLAMA_TOKEN_NULL) tokens.push_back(token);
  };
  add(llama_vocab_get_add_bos(vocab_), llama_vocab_bos(vocab_));
  return splitter_->Split(text, reserved, encode, tokens).map([&] {
    add(llama_vocab_get_add_eos(vocab_), llama_vocab_eos(vocab_));
    tokens.shrink_to_fit();
    return std::move(tokens);
  });
}

Status Vocabulary::EncodePlain(std::string_view text, std::vector<Token>& tokens,
                               const std::stop_token& stop) const {
  if (const size_t run = text.size() > kMaxUnbrokenTextBytes ? LongestRun(text) : 0;
      run > kMaxUnbrokenTextBytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("the text has {} bytes in a row that are all white space or have none; "
                            "the limit is {}",
                            run, kMaxUnbrokenTextBytes));
  }
  while (!text.empty()) {
    if (stop.stop_requested()) return Fail(ErrorCode::kUnavailable, "the request was abandoned");
    size_t end = std::min(kChunkBytes, text.size());
    while (end < text.size() && !MayCut(text, end)) ++end;
    if (Status encoded = EncodeChunk(text.substr(0, end), tokens); !encoded) return encoded;
    text.remove_prefix(end);
  }
  return {};
}

bool Vocabulary::MayCut(std::string_view text, size_t at) const {
  if (!is_sentencepiece_) return reads_words_apart_ && EndsWord(text, at);
  // A token has each space as U+2581, which is E2 96 81.
  const size_t pair =
      BytePair(text[at - 1] == ' ' ? '\x81' : text[at - 1], text[at] == ' ' ? '\xE2' : text[at]);
  return !U8_IS_TRAIL(text[at]) && !joined_bytes_[pair];
}

Status Vocabulary::EncodeChunk(std::string_view text, std::vector<Token>& tokens) const {
  if (encoder_) {
    encoder_->Encode(text, tokens);
    return {};
  }
  const auto tokenize = adds_space_         ? TokenizeDespiteSpace
                        : is_sentencepiece_ ? TokenizeHere
                                            : TokenizeWithPatterns;
  return tokenize(vocab_, text).map([&](const std::vector<Token>& found) {
    tokens.insert(tokens.end(), found.begin(), found.end());
  });
}

std::string Vocabulary::Piece(Token token) const {
  if (token < 0 || token >= size()) return {};
  const auto fill = [&](std::string& piece) {
    return llama_token_to_piece(vocab_, token, piece.data(), piece.size(), /*lstrip=*/0,
                                /*special=*/true);
  };
  std::string piece;
  // With no room, it returns the size that it needs, negated.
  piece.resize(-fill(piece));
  fill(piece);
  return piece;
}

bool Vocabulary::IsControl(Token token) const {
  return token >= 0 && token < size() && llama_vocab_is_control(vocab_, token) &&
         !splitter_->IsMistakenForControl(token);
}

bool Vocabulary::IsUnknown(Token token) const {
  return token >= 0 && token < size() &&
         (llama_vocab_get_attr(vocab_, token) & LLAMA_TOKEN_ATTR_UNKNOWN) != 0;
}

bool Vocabulary::IsMatchedWhole(Token token) const {
  constexpr int kKinds =
      LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED | LLAMA_TOKEN_ATTR_UNKNOWN;
  return token >= 0 && token < size() && (llama_vocab_get_attr(vocab_, token) & kKinds) != 0 &&
         !splitter_->IsMistakenForControl(token);
}

bool Vocabulary::EndsGeneration(Token token) const {
  return llama_vocab_is_eog(vocab_, token) && !splitter_->IsMistakenForControl(token);
}

std::string Vocabulary::bos_text() const { return Piece(llama_vocab_bos(vocab_)); }

std::string Vocabulary::eos_text() const { return Piece(llama_vocab_eos(vocab_)); }

std::optional<std::string> Vocabulary::chat_template(const char* name) const {
  const char* text = llama_model_chat_template(model_, name);
  if (text == nullptr) return std::nullopt;
  return text;
}

Result<VocabularyFile> LoadVocabulary(const std::filesystem::path& gguf) {
  Result<llama_model_ptr> model = OpenGguf(ModelFiles(gguf), /*vocabulary_only=*/true);
  if (!model) return Fail(model.error());
  // llama.cpp has not read the model's own settings.
  const std::string text = ArchitectureValue(model->get(), "context_length").value_or("");
  int32_t context = INT32_MAX;
  std::from_chars(text.data(), text.data() + text.size(), context);
  const auto encoder = BytePairEncoder::Read(model->get(), gguf);
  if (!encoder) return Fail(encoder.error());
  const Vocabulary vocabulary(model->get(), *encoder);
  const bool has_state =
      llama_model_is_hybrid(model->get()) || llama_model_is_recurrent(model->get());
  return VocabularyFile{std::move(*model), vocabulary, context, has_state};
}

}  // namespace kvkeep
