#include "llama/word_tokenizer.h"

#include <sodium/crypto_shorthash.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace kvkeep {
namespace {

constexpr int64_t kWordOverheadBytes = 128;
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

// A cut is before a space that has visible ASCII on both sides. It keeps away from special tokens,
// which may swallow a space beside them or have one added.
WordTokenizer::WordTokenizer(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {
  if (!vocabulary.ReadsWordsApart()) return;
  for (uint8_t byte = '!'; byte <= '~'; ++byte) may_end_[byte] = may_begin_[byte] = true;
  for (Token token = 0; token < vocabulary.size(); ++token) {
    const std::string piece = vocabulary.Piece(token);
    for (size_t i = 1; i < piece.size(); ++i) {
      if (piece[i] == ' ') may_end_[ByteAt(piece, i - 1)] = false;
    }
    if (piece.empty() || !vocabulary.IsMatchedWhole(token)) continue;
    may_begin_[ByteAt(piece, 0)] = false;
    may_end_[ByteAt(piece, piece.size() - 1)] = false;
  }
}

// Words stay apart in any order, so those that are not known yet are tokenised as one short text.
// The first and the last keep their places in it, where the model may add tokens.
Result<std::vector<Token>> WordTokenizer::Tokenize(std::string_view text, bool add_special,
                                                   WordMemo* memo) const {
  const std::vector<size_t> cuts = Cuts(text);
  if (cuts.size() < 2) return vocabulary_.Tokenize(text, add_special);

  using Word = std::pair<const std::string_view, std::vector<Token>>;
  std::unordered_map<std::string_view, std::vector<Token>, WordHash> distinct;
  std::vector<const Word*> words;
  std::vector<Word*> unknown;
  std::string excerpt(text.substr(0, cuts.front()));
  for (size_t i = 1; i < cuts.size(); ++i) {
    const auto [word, is_new] =
        distinct.try_emplace(text.substr(cuts[i - 1], cuts[i] - cuts[i - 1]));
    words.push_back(&*word);
    if (!is_new || (memo != nullptr && memo->Find(word->first, word->second))) continue;
    unknown.push_back(&*word);
    excerpt += word->first;
  }
  excerpt += text.substr(cuts.back());

  const Result<std::vector<Token>> found = vocabulary_.Tokenize(excerpt, add_special);
  if (!found) return Fail(found.error());
  const std::optional<std::vector<size_t>> ends = Cuts(*found);
  // The tokenizer dropped or changed a character, and so made or hid a cut.
  if (!ends || ends->size() != unknown.size() + 1) return vocabulary_.Tokenize(text, add_special);
  for (size_t i = 0; i < unknown.size(); ++i) {
    unknown[i]->second.assign(found->begin() + (*ends)[i], found->begin() + (*ends)[i + 1]);
    if (memo != nullptr) memo->Add(unknown[i]->first, unknown[i]->second);
  }
  std::vector<Token> tokens(found->begin(), found->begin() + ends->front());
  for (const Word* word : words)
    tokens.insert(tokens.end(), word->second.begin(), word->second.end());
  tokens.insert(tokens.end(), found->begin() + ends->back(), found->end());
  tokens.shrink_to_fit();
  return tokens;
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
