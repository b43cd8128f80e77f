#include "server/text/word_tokenizer.h"

#include <sodium/crypto_shorthash.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace kvkeep {
namespace {

constexpr int64_t kWordOverheadBytes = 128;
constexpr int64_t kOwnMemoBytes = int64_t{4} << 20;
// A byte from here up begins a character of three or four bytes.
constexpr uint8_t kLongCharacterLead = 0xE0;

uint8_t ByteAt(std::string_view text, size_t index) { return static_cast<uint8_t>(text[index]); }

}  // namespace

size_t WordHash::operator()(std::string_view word) const {
  static const auto kKey = [] {
    std::array<uint8_t, crypto_shorthash_KEYBYTES> key{};
    crypto_shorthash_keygen(key.data());
    return key;
  }();
  std::array<uint8_t, crypto_shorthash_BYTES> hash{};
  crypto_shorthash(hash.data(), reinterpret_cast<const uint8_t*>(word.data()), word.size(),
                   kKey.data());
  return std::bit_cast<uint64_t>(hash);
}

bool WordMemo::Find(std::string_view word, std::vector<Token>& tokens) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = words_.find(word);
  if (entry != words_.end()) tokens = entry->second;
  return entry != words_.end();
}

void WordMemo::Add(std::string_view word, std::span<const Token> tokens) {
  const auto bytes = static_cast<int64_t>(kWordOverheadBytes + word.size() + tokens.size_bytes());
  if (bytes > capacity_bytes_) return;
  const std::scoped_lock lock(mutex_);
  if (bytes_ + bytes > capacity_bytes_) {
    words_.clear();
    bytes_ = 0;
  }
  if (words_.try_emplace(std::string(word), tokens.begin(), tokens.end()).second) bytes_ += bytes;
}

int64_t WordMemo::bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

// A cut is before a space that has visible ASCII on both sides.
WordTokenizer::WordTokenizer(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {
  if (!vocabulary.ReadsWordsApart()) return;
  // Then any byte that some token has before a space is ruled out, since that token spans the cut.
  for (uint8_t byte = '!'; byte <= '~'; ++byte) may_end_[byte] = may_begin_[byte] = true;
  for (Token token = 0; token < vocabulary.size(); ++token) {
    const std::string piece = vocabulary.Piece(token);
    for (size_t i = 1; i < piece.size(); ++i) {
      if (piece[i] == ' ') may_end_[ByteAt(piece, i - 1)] = false;
    }
  }
}

Result<std::vector<Token>> WordTokenizer::Tokenize(std::string_view text, bool add_special,
                                                   WordMemo* memo, const ReservedTokens& reserved,
                                                   const std::stop_token& stop) const {
  WordMemo own(kOwnMemoBytes);
  return vocabulary_.Tokenize(
      text, add_special, reserved, [&](std::string_view plain, std::vector<Token>& tokens) {
        return EncodeWords(plain, memo != nullptr ? *memo : own, stop, tokens);
      });
}

// Words stay apart in any order, so those that are not known yet are tokenised as one short text.
// The first and the last, which may have any edge, keep their places in it.
Status WordTokenizer::EncodeWords(std::string_view text, WordMemo& memo,
                                  const std::stop_token& stop, std::vector<Token>& tokens) const {
  std::vector<size_t> word_ends = Cuts(text);
  word_ends.push_back(text.size());

  using Word = std::pair<const std::string_view, std::vector<Token>>;
  std::unordered_map<std::string_view, std::vector<Token>, WordHash> distinct;
  std::vector<const Word*> words;
  std::vector<Word*> unknown;
  std::string excerpt;
  size_t begin = 0;
  for (const size_t end : word_ends) {
    const auto [word, is_new] = distinct.try_emplace(text.substr(begin, end - begin));
    begin = end;
    words.push_back(&*word);
    if (!is_new || memo.Find(word->first, word->second)) continue;
    unknown.push_back(&*word);
    excerpt += word->first;
  }

  std::vector<Token> found;
  if (Status encoded = vocabulary_.EncodePlain(excerpt, found, stop); !encoded) return encoded;
  std::optional<std::vector<size_t>> cuts = std::vector<size_t>();
  if (unknown.size() > 1) {
    cuts = Cuts(found);
    // The tokenizer dropped or changed a character, and so made or hid a cut.
    if (!cuts || cuts->size() + 1 != unknown.size()) {
      return vocabulary_.EncodePlain(text, tokens, stop);
    }
  }
  cuts->push_back(found.size());
  for (size_t i = 0; i < unknown.size(); ++i) {
    unknown[i]->second.assign(found.begin() + (i == 0 ? 0 : (*cuts)[i - 1]),
                              found.begin() + (*cuts)[i]);
    memo.Add(unknown[i]->first, unknown[i]->second);
  }
  for (const Word* word : words) {
    tokens.insert(tokens.end(), word->second.begin(), word->second.end());
  }
  return {};
}

std::vector<size_t> WordTokenizer::Cuts(std::string_view text) const {
  std::vector<size_t> cuts;
  for (size_t i = 1; i + 1 < text.size(); ++i) {
    if (text[i] != ' ' || !may_end_[ByteAt(text, i - 1)] || !may_begin_[ByteAt(text, i + 1)]) {
      continue;
    }
    // A character that was cut short may be taken to include the space.
    const auto is_lead = [&](size_t back) {
      return back <= i && ByteAt(text, i - back) >= kLongCharacterLead;
    };
    if (!is_lead(2) && !is_lead(3)) cuts.push_back(i);
  }
  return cuts;
}

std::optional<std::vector<size_t>> WordTokenizer::Cuts(std::span<const Token> tokens) const {
  std::string text;
  std::vector<size_t> starts;
  for (const Token token : tokens) {
    starts.push_back(text.size());
    text += vocabulary_.Piece(token);
  }
  std::vector<size_t> cuts = Cuts(text);
  for (size_t& cut : cuts) {
    const auto start = std::ranges::lower_bound(starts, cut);
    if (start == starts.end() || *start != cut) return std::nullopt;
    cut = start - starts.begin();
  }
  return cuts;
}

}  // namespace kvkeep
