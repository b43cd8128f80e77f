#include "server/llama/vocabulary.h"

#include <gmock/gmock.h>
#include <llama.h>

#include <random>

#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

using testing::HasSubstr;

std::string RoundTrip(const Vocabulary& vocabulary, std::string_view text) {
  std::string bytes;
  for (const Token token : Must(vocabulary.Tokenize(text, /*add_special=*/false))) {
    bytes += vocabulary.Piece(token);
  }
  return bytes;
}

class VocabularyTest : public ModelTest {};

TEST_P(VocabularyTest, TextSurvivesARoundTrip) {
  for (const std::string text :
       {"", " ", "Hello,  world!\r\n", "naïve 日本語 🦙", "a<|im_end|>b"}) {
    EXPECT_EQ(RoundTrip(model->vocabulary(), text), text);
  }
}

TEST_P(VocabularyTest, ReadsSpecialTokensAsThemselves) {
  const Vocabulary& vocabulary = model->vocabulary();
  const std::vector<Token> tokens = Must(vocabulary.Tokenize("a<|im_end|>", /*add_special=*/false));
  ASSERT_EQ(tokens.size(), 2);
  EXPECT_FALSE(vocabulary.IsControl(tokens[0]) || vocabulary.EndsGeneration(tokens[0]));
  EXPECT_TRUE(vocabulary.IsControl(tokens[1]) && vocabulary.EndsGeneration(tokens[1]));
  EXPECT_EQ(vocabulary.eos_text(), "<|im_end|>");
  EXPECT_THAT(vocabulary.chat_template().value_or(""), HasSubstr("<|im_start|>"));
}

TEST_P(VocabularyTest, IdsOutsideTheVocabularyAreNothing) {
  for (const Token token : {-1, model->vocabulary().size()}) {
    EXPECT_EQ(model->vocabulary().Piece(token), "");
    EXPECT_FALSE(model->vocabulary().IsControl(token));
    EXPECT_FALSE(model->vocabulary().EndsGeneration(token));
  }
}

TEST_P(VocabularyTest, ArbitraryBytesGiveTokensOrAnError) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int encoded = 0;
  for (int trial = 0; trial < 200; ++trial) {
    std::string text = trial == 0 ? "\xF7\xBF\xBF\xBF" : "";  // Past the last code point.
    for (int index = 0; index < 20; ++index) text += static_cast<char>(random());
    const auto tokens = model->vocabulary().Tokenize(text, /*add_special=*/true);
    encoded += tokens ? 1 : 0;
    EXPECT_TRUE(tokens ? !tokens->empty() : tokens.error().code == ErrorCode::kInvalidArgument);
  }
  EXPECT_GT(encoded, 100);
}

TEST_P(VocabularyTest, LongUnbrokenTextDoesNotOverflowTheStack) {
  for (const std::string_view unit : {"a", " ", " \u3000"}) {
    std::string longest;
    while (longest.size() < kMaxUnbrokenTextBytes) longest += unit;
    EXPECT_TRUE(RoundTrip(model->vocabulary(), longest) == longest);
    const auto refused =
        model->vocabulary().Tokenize(longest + unit.front(), /*add_special=*/false);
    ASSERT_FALSE(refused);
    EXPECT_THAT(refused.error().message, HasSubstr("the limit is 262144"));
  }
}

INSTANTIATE_TEST_SUITE_P(Models, VocabularyTest,
                         testing::Values("llama", "regex-tokenizer", "Q8_0"), ModelTest::Name);

class AgreementWithLlamaTest : public ModelTest {};

// Blocks are found by their tokens, so the splitting and the chunks must change none.
TEST_P(AgreementWithLlamaTest, TokensAreThoseOfOneCallForTheWholeText) {
  const Vocabulary& vocabulary = model->vocabulary();
  const std::vector<std::string> words = {" ",   " ", " ", "  ", "\n",   "\n\n", "the", "It", "'s",
                                          "123", ".", ",", "é",  "日本", "。",   "🦙",  "▁",  "<|"};
  const std::vector<std::string> added = {"<|im_start|>", "<|im_end|>", "<s>", "</s>", "<unk>"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 100; ++trial) {
    const bool is_long = trial < 4;
    std::string text;
    for (size_t left = is_long ? 10000 : random() % 20; left > 0; --left) {
      const auto& parts = !is_long && random() % 3 == 0 ? added : words;
      text += parts[random() % parts.size()];
    }
    const bool add_special = trial % 2 == 0;
    std::vector<Token> whole(3 * text.size() + 8);
    whole.resize(llama_tokenize(vocabulary.vocab(), text.data(), text.size(), whole.data(),
                                whole.size(), add_special, /*parse_special=*/true));
    ASSERT_EQ(Must(vocabulary.Tokenize(text, add_special)), whole) << text;
  }
}

INSTANTIATE_TEST_SUITE_P(Models, AgreementWithLlamaTest,
                         testing::Values("llama", "regex-tokenizer", "sentencepiece", "Q8_0"),
                         ModelTest::Name);

TEST(AbandonedTextTest, IsNotTokenised) {
  const auto model = Must(Model::Load(ModelPath("llama")));
  std::stop_source stop;
  std::vector<Token> tokens;
  ASSERT_TRUE(model->vocabulary().EncodePlain("a", tokens, stop.get_token()));
  stop.request_stop();
  EXPECT_FALSE(model->vocabulary().EncodePlain("b", tokens, stop.get_token()));
  EXPECT_THAT(tokens, testing::ElementsAre('a'));
}

TEST(SpecialTokensTest, BosIsAddedOnlyOnRequest) {
  const auto model = Must(Model::Load(ModelPath("regex-tokenizer")));
  const Vocabulary& vocabulary = model->vocabulary();
  const std::vector<Token> tokens = Must(vocabulary.Tokenize("a", /*add_special=*/true));
  ASSERT_EQ(tokens.size(), 2);
  EXPECT_EQ(vocabulary.Piece(tokens[0]), "<|endoftext|>");
  EXPECT_EQ(vocabulary.bos_text(), "<|endoftext|>");
  EXPECT_EQ(Must(vocabulary.Tokenize("a", /*add_special=*/false)), std::vector{tokens[1]});
}

}  // namespace
}  // namespace kvkeep
