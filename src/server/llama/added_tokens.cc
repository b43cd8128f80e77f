#include "server/llama/added_tokens.h"

#include <unicode/uchar.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <utility>

namespace kvkeep {
namespace {

// These two move `at` past the character. It is negative if it is ill-formed, or there is none.
UChar32 NextCharacter(std::string_view text, size_t& at) {
  UChar32 character = U_SENTINEL;
  if (at == text.size()) return character;
  // NOLINTNEXTLINE(bugprone-inc-dec-in-conditions): within ICU's macro.
  U8_NEXT(text, at, text.size(), character);
  return character;
}

UChar32 PreviousCharacter(std::string_view text, size_t& at) {
  UChar32 character = U_SENTINEL;
  if (at == 0) return character;
  auto index = static_cast<int32_t>(at);
  U8_PREV(text.data(), 0, index, character);
  at = index;
  return character;
}

// A regular expression's \w.
bool IsWordCharacter(UChar32 character) {
  return u_isUAlphabetic(character) || u_hasBinaryProperty(character, UCHAR_JOIN_CONTROL) ||
         (U_GET_GC_MASK(character) & (U_GC_M_MASK | U_GC_ND_MASK | U_GC_PC_MASK)) != 0;
}

bool CountsAt(const AddedToken& added, std::string_view text, size_t at,
              const ReservedTokens& reserved) {
  size_t begin = at;
  size_t end = at + added.spelling.size();
  if (added.single_word && (IsWordCharacter(PreviousCharacter(text, begin)) ||
                            IsWordCharacter(NextCharacter(text, end)))) {
    return false;
  }
  // A normalizer may have put a space ahead of the spelling.
  return !std::ranges::binary_search(reserved.tokens, added.token) ||
         std::ranges::binary_search(reserved.starts, at) ||
         (text[at] == ' ' && std::ranges::binary_search(reserved.starts, at + 1));
}

// The end of a word costs nothing, since the pre-tokenizer cuts there anyway. 0 if there is no
// place.
size_t CutOffset(std::string_view spelling) {
  for (size_t at = 1; at < spelling.size(); ++at) {
    if (EndsWord(spelling, at)) return at;
  }
  size_t last = spelling.size();
  PreviousCharacter(spelling, last);
  return last;
}

}  // namespace

bool EndsWord(std::string_view text, size_t at) {
  if (U8_IS_TRAIL(text[at])) return false;
  size_t before = at;
  if (!u_isalnum(PreviousCharacter(text, before))) return false;
  const UChar32 next = NextCharacter(text, at);
  return u_isUWhiteSpace(next) ||
         (next != '\'' && (U_GET_GC_MASK(next) & (U_GC_P_MASK | U_GC_S_MASK)) != 0);
}

void AddedTokens::Add(AddedToken added) {
  if (added.spelling.empty()) return;
  begins_[static_cast<uint8_t>(added.spelling.front())] = true;
  uint64_t node = 0;
  for (const char byte : added.spelling) {
    const auto [edge, is_new] =
        edges_.try_emplace(node * 256 + static_cast<uint8_t>(byte), ends_.size());
    if (is_new) ends_.push_back(-1);
    node = edge->second;
  }
  ends_[node] = static_cast<int32_t>(tokens_.size());
  tokens_.push_back(std::move(added));
}

template <typename Visit>
void AddedTokens::EachAt(std::string_view text, size_t at, Visit visit) const {
  if (!begins_[static_cast<uint8_t>(text[at])]) return;
  for (uint64_t node = 0; at < text.size(); ++at) {
    const auto edge = edges_.find(node * 256 + static_cast<uint8_t>(text[at]));
    if (edge == edges_.end()) return;
    node = edge->second;
    if (ends_[node] >= 0) visit(tokens_[ends_[node]]);
  }
}

std::optional<AddedTokens::Match> AddedTokens::Find(std::string_view text, size_t from,
                                                    const ReservedTokens& reserved) const {
  for (size_t at = from; at < text.size() && !empty(); ++at) {
    const AddedToken* longest = nullptr;
    EachAt(text, at, [&](const AddedToken& added) {
      if (CountsAt(added, text, at, reserved)) longest = &added;
    });
    if (longest == nullptr) continue;
    Match match{longest->token, at, at + longest->spelling.size()};
    const auto takes = [&](UChar32 character) {
      return u_isUWhiteSpace(character) && (character != ' ' || !longest->spares_spaces);
    };
    for (size_t next = match.begin;
         longest->lstrip && next > from && takes(PreviousCharacter(text, next));) {
      match.begin = next;
    }
    for (size_t next = match.end; longest->rstrip && takes(NextCharacter(text, next));) {
      match.end = next;
    }
    return match;
  }
  return std::nullopt;
}

std::vector<size_t> AddedTokens::CutsWithinSpellings(std::string_view text) const {
  std::vector<size_t> cuts;
  for (size_t at = 0; at < text.size(); ++at) {
    EachAt(text, at, [&](const AddedToken& added) {
      if (const size_t place = CutOffset(added.spelling); place > 0) cuts.push_back(at + place);
    });
  }
  std::ranges::sort(cuts);
  cuts.erase(std::ranges::unique(cuts).begin(), cuts.end());
  return cuts;
}

}  // namespace kvkeep
