#include "server/llama/byte_pair_encoder.h"

#include <fmt/format.h>
#include <ggml-cpp.h>
#include <llama.h>

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

#include "server/llama/model_file.h"
#include "server/llama/runtime.h"

namespace kvkeep {
namespace {

constexpr Token kAbsentToken = -1;

uint64_t TokenPair(Token left, Token right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

// GPT-2's alphabet: a printable byte of Latin-1 stands for itself, and the others for U+0100 on.
std::array<std::string, 256> ByteSpellings() {
  std::array<std::string, 256> spellings;
  int next_other = 0x100;
  for (int byte = 0; byte < 256; ++byte) {
    const bool is_printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const int code = is_printable ? byte : next_other++;
    if (code >= 0x80) spellings[byte] += static_cast<char>(0xC0 | code >> 6);
    spellings[byte] += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
  return spellings;
}

}  // namespace

Result<std::shared_ptr<const BytePairEncoder>> BytePairEncoder::Read(
    const llama_model* model, const std::filesystem::path& file) {
  const auto pre = MetadataValue(model, "tokenizer.ggml.pre");
  const bool is_tekken = pre == "tekken";
  if (MetadataValue(model, "tokenizer.ggml.model") != "gpt2" || (!is_tekken && pre != "gpt-4o")) {
    return nullptr;
  }
  const auto ignores = MetadataValue(model, "tokenizer.kvkeep.ignore_merges");
  const CasedWords words{.max_digits = is_tekken ? 1 : 3, .keeps_contractions = !is_tekken};
  BytePairEncoder encoder(model, words, ignores ? ignores == "true" : is_tekken);
  const Status read = CallLlama(ErrorCode::kIo, [&] {
    const gguf_context_ptr gguf(gguf_init_from_file(file.c_str(), {.no_alloc = true}));
    const int64_t key = gguf ? gguf_find_key(gguf.get(), "tokenizer.ggml.merges") : -1;
    if (key < 0 || gguf_get_kv_type(gguf.get(), key) != GGUF_TYPE_ARRAY ||
        gguf_get_arr_type(gguf.get(), key) != GGUF_TYPE_STRING) {
      return false;
    }
    for (size_t rank = 0; rank < gguf_get_arr_n(gguf.get(), key); ++rank) {
      encoder.AddMerge(gguf_get_arr_str(gguf.get(), key, rank));
    }
    return true;
  });
  if (!read) return Fail(ErrorCode::kIo, fmt::format("cannot read merges from {}", file.string()));
  std::ranges::stable_sort(encoder.merges_, {}, &Merge::pair);
  return std::make_shared<const BytePairEncoder>(std::move(encoder));
}

BytePairEncoder::BytePairEncoder(const llama_model* model, CasedWords words, bool ignores_merges)
    : words_(words), ignores_merges_(ignores_merges), spellings_(ByteSpellings()) {
  const llama_vocab* vocab = llama_model_get_vocab(model);
  tokens_.reserve(llama_vocab_n_tokens(vocab));
  for (Token token = 0; token < llama_vocab_n_tokens(vocab); ++token) {
    if ((llama_vocab_get_attr(vocab, token) & LLAMA_TOKEN_ATTR_NORMAL) != 0) {
      tokens_.emplace(llama_vocab_get_text(vocab, token), token);
    }
  }
  for (size_t byte = 0; byte < 256; ++byte) byte_tokens_[byte] = Find(spellings_[byte]);
}

Token BytePairEncoder::Find(std::string_view spelling) const {
  const auto found = tokens_.find(spelling);
  return found == tokens_.end() ? kAbsentToken : found->second;
}

void BytePairEncoder::AddMerge(std::string_view spellings) {
  const size_t space = spellings.find(' ');
  if (space == std::string_view::npos) return;
  const std::string_view first = spellings.substr(0, space);
  const std::string_view second = spellings.substr(space + 1);
  const Token left = Find(first);
  const Token right = Find(second);
  const Token merged = Find(std::string(first).append(second));
  if (left < 0 || right < 0 || merged < 0) return;
  merges_.push_back({TokenPair(left, right), static_cast<int32_t>(merges_.size()), merged});
}

const BytePairEncoder::Merge* BytePairEncoder::FindMerge(Token left, Token right) const {
  const uint64_t pair = TokenPair(left, right);
  const auto merge = std::ranges::lower_bound(merges_, pair, {}, &Merge::pair);
  return merge != merges_.end() && merge->pair == pair ? &*merge : nullptr;
}

void BytePairEncoder::Encode(std::string_view text, std::vector<Token>& tokens) const {
  std::string spelling;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, words_.FirstWordBytes(text));
    text.remove_prefix(word.size());
    spelling.clear();
    for (const char byte : word) spelling += spellings_[static_cast<uint8_t>(byte)];
    if (const Token whole = ignores_merges_ ? Find(spelling) : kAbsentToken; whole >= 0) {
      tokens.push_back(whole);
    } else {
      EncodeWord(word, tokens);
    }
  }
}

void BytePairEncoder::EncodeWord(std::string_view word, std::vector<Token>& tokens) const {
  // A linked list. A symbol that has been merged into the one before it has no token.
  struct Symbol {
    Token token;
    int32_t previous;
    int32_t next;
  };
  std::vector<Symbol> symbols;
  for (const char byte : word) {
    const Token token = byte_tokens_[static_cast<uint8_t>(byte)];
    const auto index = static_cast<int32_t>(symbols.size());
    if (token >= 0) symbols.push_back({token, index - 1, index + 1});
  }
  const auto count = static_cast<int32_t>(symbols.size());
  const auto merge_at = [&](int32_t left) -> const Merge* {
    if (left < 0 || symbols[left].next == count) return nullptr;
    return FindMerge(symbols[left].token, symbols[symbols[left].next].token);
  };

  using Candidate = std::pair<int32_t, int32_t>;  // A rank, and the left symbol.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto consider = [&](int32_t left) {
    if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left);
  };
  for (int32_t left = 0; left < count; ++left) consider(left);
  while (!candidates.empty()) {
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the two has merged since.
    Symbol& right = symbols[symbols[left].next];
    right.token = kAbsentToken;
    symbols[left].token = merge->merged;
    symbols[left].next = right.next;
    if (right.next < count) symbols[right.next].previous = left;
    consider(symbols[left].previous);
    consider(left);
  }
  for (int32_t at = 0; at < count; at = symbols[at].next) tokens.push_back(symbols[at].token);
}

}  // namespace kvkeep
