#include "llama/vocabulary.h"

#include <fmt/format.h>
#include <llama.h>
#include <pthread.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <mutex>

#include "llama/model_file.h"
#include "llama/runtime.h"

namespace kvkeep {
namespace {

// Many of llama.cpp's pre-tokenizers run on std::regex, which recurses for each character of a
// match. A match spans at most a run of white space and a run of other characters.
constexpr size_t kStackBytesPerRunByte = 2048;
constexpr size_t kRunBytesForAnyStack = 512;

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

Result<std::vector<Token>> TokenizeHere(const llama_vocab* vocab, std::string_view text,
                                        bool add_special) {
  constexpr size_t kAddedTokens = 8;
  std::vector<Token> tokens(text.size() + kAddedTokens);
  const auto fill = [&] {
    return llama_tokenize(vocab, text.empty() ? "" : text.data(), text.size(), tokens.data(),
                          tokens.size(), add_special, /*parse_special=*/true);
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
  tokens.shrink_to_fit();
  return tokens;
}

}  // namespace

Vocabulary::Vocabulary(const llama_model* model)
    : model_(model), vocab_(llama_model_get_vocab(model)) {}

int32_t Vocabulary::size() const { return llama_vocab_n_tokens(vocab_); }

Result<std::vector<Token>> Vocabulary::Tokenize(std::string_view text, bool add_special) const {
  if (text.size() > std::numeric_limits<int32_t>::max() / 2) {
    return Fail(ErrorCode::kInvalidArgument, "the text is longer than 1 GiB");
  }
  const size_t run = LongestRun(text);
  if (run <= kRunBytesForAnyStack) return TokenizeHere(vocab_, text, add_special);
  if (run > kMaxUnbrokenTextBytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("the text has {} bytes in a row that are all white space or have none; "
                            "the limit is {}",
                            run, kMaxUnbrokenTextBytes));
  }
  static std::mutex one_at_a_time;  // Such a stack can take a hundred megabytes.
  const std::scoped_lock lock(one_at_a_time);
  Result<std::vector<Token>> tokens;
  return RunWithStack(run * kStackBytesPerRunByte,
                      [&] { tokens = TokenizeHere(vocab_, text, add_special); })
      .and_then([&] { return std::move(tokens); });
}

std::string Vocabulary::Piece(Token token) const {
  if (token < 0 || token >= size()) return {};
  const auto fill = [&](std::string& piece) {
    return llama_token_to_piece(vocab_, token, piece.data(), piece.size(), /*lstrip=*/0,
                                /*special=*/true);
  };
  std::string piece;
  piece.resize(-fill(piece));
  fill(piece);
  return piece;
}

bool Vocabulary::IsControl(Token token) const {
  return token >= 0 && token < size() && llama_vocab_is_control(vocab_, token);
}

bool Vocabulary::IsMatchedWhole(Token token) const {
  constexpr int kKinds =
      LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED | LLAMA_TOKEN_ATTR_UNKNOWN;
  return token >= 0 && token < size() && (llama_vocab_get_attr(vocab_, token) & kKinds) != 0;
}

bool Vocabulary::ReadsWordsApart() const {
  if (llama_vocab_type(vocab_) == LLAMA_VOCAB_TYPE_SPM) return true;  // It has no pre-tokenizer.
  return MetadataValue(model_, "tokenizer.ggml.model") == "gpt2" &&
         std::ranges::count(kWordwisePreTokenizers,
                            MetadataValue(model_, "tokenizer.ggml.pre").value_or("")) > 0;
}

bool Vocabulary::EndsGeneration(Token token) const { return llama_vocab_is_eog(vocab_, token); }

std::string Vocabulary::bos_text() const { return Piece(llama_vocab_bos(vocab_)); }

std::string Vocabulary::eos_text() const { return Piece(llama_vocab_eos(vocab_)); }

std::optional<std::string> Vocabulary::chat_template(const char* name) const {
  const char* text = llama_model_chat_template(model_, name);
  if (text == nullptr) return std::nullopt;
  return text;
}

}  // namespace kvkeep
