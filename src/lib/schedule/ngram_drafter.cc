#include "lib/schedule/ngram_drafter.h"

#include <algorithm>
#include <bit>

namespace kvkeep {
namespace {

// The lengths of the n-grams that are indexed.
constexpr std::array kOrders = {1, 3, 8};
constexpr int32_t kIndexedPerRead = 4096;
// The index never grows, so it is made for so long a reply. Past its size, old n-grams give way.
constexpr int32_t kIndexedReplyTokens = 8192;
constexpr size_t kMaxIndexSlots = size_t{1} << 19;

constexpr int32_t kLongestCompared = 32;
// The longest match of each class but the last, and how often each class guesses right at first.
constexpr std::array kClassEnds = {1, 2, 3, 5, 8, 14, 24};
constexpr std::array kFirstChances = {0.15F, 0.35F, 0.45F, 0.55F, 0.7F, 0.8F, 0.92F, 0.97F};
constexpr float kFirstChanceWeight = 4;  // In guesses.
constexpr float kRecordDecay = 0.96F;

size_t ClassOf(int32_t match_tokens) {
  return std::ranges::lower_bound(kClassEnds, match_tokens) - kClassEnds.begin();
}

int32_t CommonSuffix(std::span<const Token> a, std::span<const Token> b) {
  a = a.last(std::min<size_t>(a.size(), kLongestCompared));
  return static_cast<int32_t>(std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first -
                              a.rbegin());
}

}  // namespace

void NgramDrafter::Read(std::span<const Token> tokens, int32_t max_tokens) {
  const auto size = static_cast<int32_t>(tokens.size());
  if (index_.empty()) {
    const size_t positions = size + std::min(max_tokens - size, kIndexedReplyTokens);
    index_.resize(std::min(std::bit_ceil(positions * kOrders.size()), kMaxIndexSlots));
    unindexed_ = read_ = size;
  }
  for (const int32_t end = std::max(unindexed_ - kIndexedPerRead, 0); unindexed_ > end;) {
    --unindexed_;
    for (const int32_t order : kOrders) {
      int32_t& slot = Slot(tokens.first(unindexed_), order);
      if (slot == 0) slot = unindexed_;
    }
  }
  if (read_ == size) Search(tokens);
  while (read_ < size) Follow(tokens.first(++read_));
}

double NgramDrafter::Chance(int32_t right) const {
  if (match_.tokens == 0) return 0;
  const size_t kind = ClassOf(match_.tokens + right);
  return (records_[kind].right + kFirstChances[kind] * kFirstChanceWeight) /
         (records_[kind].made + kFirstChanceWeight);
}

std::span<const Token> NgramDrafter::Draft(std::span<const Token> tokens, int32_t count) {
  draft_.clear();
  // A match may run into its own guesses, as when a short pattern repeats.
  for (int32_t from = match_.next; from < match_.next + count; ++from) {
    const Token guess = from < read_ ? tokens[from] : draft_[from - read_];
    draft_.push_back(guess);
  }
  return draft_;
}

int32_t& NgramDrafter::Slot(std::span<const Token> before, int32_t order) {
  uint64_t hash = order;
  for (const Token token : before.last(std::min<size_t>(before.size(), order))) {
    hash = (std::rotl(hash, 29) ^ static_cast<uint64_t>(token)) * 0x9E3779B97F4A7C15;
  }
  return index_[(hash >> 40) & (index_.size() - 1)];
}

// The last of `tokens` is new.
void NgramDrafter::Follow(std::span<const Token> tokens) {
  const auto position = static_cast<int32_t>(tokens.size()) - 1;
  if (match_.tokens > 0) {
    const bool right = tokens[match_.next] == tokens.back();
    Record& record = records_[ClassOf(match_.tokens)];
    record = {kRecordDecay * record.right + (right ? 1.0F : 0.0F), kRecordDecay * record.made + 1};
    match_ = right ? Match{match_.next + 1, match_.tokens + 1} : Match();
  }
  for (const int32_t order : kOrders) Slot(tokens.first(position), order) = position;
  Search(tokens);
}

// Takes a longer match if there is one.
void NgramDrafter::Search(std::span<const Token> tokens) {
  for (const int32_t order : kOrders) {
    const int32_t next = Slot(tokens, order);
    const int32_t common = CommonSuffix(tokens.first(next), tokens);
    if (common > match_.tokens) match_ = {next, common};
  }
}

}  // namespace kvkeep
