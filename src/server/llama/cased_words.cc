#include "server/llama/cased_words.h"

#include <unicode/uchar.h>
#include <unicode/utf8.h>

#include <cstdint>

namespace kvkeep {
namespace {

// The pattern's classes of characters, as sets of Unicode's categories.
constexpr uint32_t kCaselessClass = U_GC_LM_MASK | U_GC_LO_MASK | U_GC_M_MASK;
constexpr uint32_t kUpperClass = U_GC_LU_MASK | U_GC_LT_MASK | kCaselessClass;
constexpr uint32_t kLowerClass = U_GC_LL_MASK | kCaselessClass;
// Two bits that no category has. A character of these classes is of no other.
constexpr uint32_t kBreakClass = 1U << 30;  // \r and \n.
constexpr uint32_t kBlankClass = 1U << 31;  // Other white space.
constexpr uint32_t kLeadClass = ~(U_GC_L_MASK | U_GC_N_MASK | kBreakClass);
constexpr uint32_t kSignClass = kLeadClass & ~kBlankClass;
static_assert(U_CHAR_CATEGORY_COUNT <= 30);

// A place in a text, which moves on over what matches.
struct WordCursor {
  UChar32 Next() {
    UChar32 character = 0;
    // NOLINTNEXTLINE(bugprone-inc-dec-in-conditions): within ICU's macro.
    U8_NEXT_OR_FFFD(text, at, text.size(), character);
    return character;
  }

  bool Take(uint32_t classes) {
    if (at == text.size()) return false;
    WordCursor ahead = *this;
    const UChar32 character = ahead.Next();
    const uint32_t own = character == '\r' || character == '\n' ? kBreakClass
                         : u_isUWhiteSpace(character)           ? kBlankClass
                                                                : U_GET_GC_MASK(character);
    if ((own & classes) != 0) at = ahead.at;
    return (own & classes) != 0;
  }

  bool TakeAll(uint32_t classes) {
    const size_t start = at;
    while (Take(classes)) continue;
    return at > start;
  }

  // `word` is in small letters, and matches either case.
  bool TakeWord(std::string_view word) {
    WordCursor ahead = *this;
    for (const char letter : word) {
      if (ahead.at == text.size() || u_foldCase(ahead.Next(), 0) != letter) return false;
    }
    at = ahead.at;
    return true;
  }

  std::string_view text;
  size_t at = 0;
};

// These return where their match ends, or 0 if there is none.

// upper* lower+
size_t EndOfLowerWord(WordCursor cursor) {
  size_t after_caseless = 0;  // The last one stands in for `lower+`, if no small letter follows.
  do {
    if (cursor.TakeAll(kCaselessClass)) after_caseless = cursor.at;
  } while (cursor.Take(kUpperClass));
  return cursor.TakeAll(kLowerClass) ? cursor.at : after_caseless;
}

// lead? upper* lower+ | lead? upper+ lower*
size_t EndOfLetters(std::string_view text) {
  WordCursor cursor{text};
  const bool has_lead = cursor.Take(kLeadClass);
  if (const size_t end = EndOfLowerWord(cursor); end > 0) return end;
  // A mark can lead a word, or be one.
  if (const size_t end = has_lead ? EndOfLowerWord({text}) : 0; end > 0) return end;
  return cursor.TakeAll(kUpperClass) ? cursor.at : 0;
}

// " "? sign+ [\r\n/]*
size_t EndOfSigns(std::string_view text) {
  WordCursor cursor{text};
  cursor.TakeWord(" ");
  if (!cursor.TakeAll(kSignClass)) return 0;
  while (cursor.Take(kBreakClass) || cursor.TakeWord("/")) continue;
  return cursor.at;
}

// \s*[\r\n]+ | \s+(?!\S) | \s+
size_t EndOfSpace(std::string_view text) {
  WordCursor cursor{text};
  size_t after_break = 0;
  size_t before_last = 0;
  for (size_t at = 0; cursor.Take(kBreakClass | kBlankClass); at = cursor.at) {
    if (text[at] == '\r' || text[at] == '\n') after_break = cursor.at;
    before_last = at;
  }
  if (after_break > 0) return after_break;
  return cursor.at < text.size() && before_last > 0 ? before_last : cursor.at;
}

}  // namespace

size_t CasedWords::FirstWordBytes(std::string_view text) const {
  WordCursor cursor{text, EndOfLetters(text)};
  if (cursor.at > 0) {
    for (const std::string_view ending : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
      if (!keeps_contractions || cursor.TakeWord(ending)) break;
    }
    return cursor.at;
  }
  for (int digits = 0; digits < max_digits && cursor.Take(U_GC_N_MASK);) ++digits;
  if (cursor.at > 0) return cursor.at;
  const size_t end = EndOfSigns(text);
  return end > 0 ? end : EndOfSpace(text);
}

}  // namespace kvkeep
