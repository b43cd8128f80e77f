#include "server/llama/cased_words.h"

#include <gtest/gtest.h>

#include <string>

namespace kvkeep {
namespace {

constexpr CasedWords kTekkenWords;
constexpr CasedWords kO200kWords{.max_digits = 3, .keeps_contractions = true};

std::string WithBarsAfterWords(CasedWords words, std::string_view text) {
  std::string barred;
  while (!text.empty()) {
    const size_t size = words.FirstWordBytes(text);
    barred.append(text.substr(0, size)).push_back('|');
    text.remove_prefix(size);
  }
  return barred;
}

TEST(CasedWordsTest, CaseCountsInEveryScriptAndMarksStayInTheirWords) {
  EXPECT_EQ(WithBarsAfterWords(kTekkenWords, "приветМир XMLFile"), "привет|Мир| XMLFile|");
  EXPECT_EQ(WithBarsAfterWords(kTekkenWords, "नमस्ते दुनिया"), "नमस्ते| दुनिया|");
  EXPECT_EQ(WithBarsAfterWords(kTekkenWords, "A本BC 1\u0301A"), "A本|BC| |1|\u0301|A|");
}

TEST(CasedWordsTest, O200kKeepsContractionsAndThreeDigitsTogether) {
  EXPECT_EQ(WithBarsAfterWords(kO200kWords, "WE'LL's 12345"), "WE'LL|'s| |123|45|");
  EXPECT_EQ(WithBarsAfterWords(kTekkenWords, "we'll 12"), "we|'ll| |1|2|");
}

TEST(CasedWordsTest, WhiteSpaceEndsAtABreakOrLeavesOneSpaceForTheNextWord) {
  EXPECT_EQ(WithBarsAfterWords(kTekkenWords, "a \n   b .\n/c  "), "a| \n|  | b| .\n/|c|  |");
}

TEST(CasedWordsTest, BytesThatAreNotUtf8AreSigns) {
  EXPECT_EQ(WithBarsAfterWords(kO200kWords, "x\xFF\xFEy'\xE2\x96"), "x|\xFF\xFE|y|'\xE2\x96|");
}

}  // namespace
}  // namespace kvkeep
