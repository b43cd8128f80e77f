#include "server/text/word_tokenizer.h"

#include <gmock/gmock.h>
#include <llama-cpp.h>

#include <algorithm>
#include <array>
#include <random>

#include "server/llama/runtime.h"
#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

std::string AwkwardText(std::mt19937& random) {
  static const std::vector<std::string> kParts = {" ",
                                                  " ",
                                                  " ",
                                                  " ",
                                                  " ",
                                                  " ",
                                                  "  ",
                                                  "\n",
                                                  "\r\n",
                                                  " \n ",
                                                  "\t",
                                                  "the",
                                                  "a",
                                                  "It",
                                                  "'s",
                                                  "'",
                                                  "12345",
                                                  "7",
                                                  ".",
                                                  "\":",
                                                  "{\"",
                                                  "}",
                                                  ",",
                                                  "/",
                                                  "é",
                                                  "日本語",
                                                  "🦙",
                                                  "\u00A0",
                                                  "<|im_start|>",
                                                  "<|im_end|>",
                                                  "<s>",
                                                  "</s>",
                                                  "<|",
                                                  ">"};
  // These are dropped or changed by some tokenizers.
  static const std::vector<std::string> kRare = {"▁", "\x04", "\xF0", "\xE2\x96"};
  std::string text;
  for (size_t left = random() % 150; left > 0; --left) {
    const std::vector<std::string>& parts = random() % 200 == 0 ? kRare : kParts;
    text += parts[random() % parts.size()];
  }
  return text;
}

void ExpectAgreement(const Vocabulary& vocabulary, int trials) {
  const WordTokenizer tokenizer(vocabulary);
  constexpr int64_t kMemoBytes = 32 << 10;
  WordMemo memo(kMemoBytes);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < trials; ++trial) {
    const std::string text = AwkwardText(random);
    const bool add_special = trial % 2 == 0;
    const auto whole = vocabulary.Tokenize(text, add_special).value_or(std::vector<Token>());
    for (WordMemo* each : std::array<WordMemo*, 3>{nullptr, &memo, &memo}) {
      ASSERT_EQ(tokenizer.Tokenize(text, add_special, each).value_or(std::vector<Token>()), whole)
          << text;
    }
    ASSERT_LE(memo.bytes(), kMemoBytes);
  }
  EXPECT_GT(memo.bytes(), 0);
}

class WordTokenizerTest : public ModelTest {};

TEST_P(WordTokenizerTest, AgreesWithTheWholeText) { ExpectAgreement(model->vocabulary(), 200); }

INSTANTIATE_TEST_SUITE_P(Models, WordTokenizerTest,
                         testing::Values("llama", "regex-tokenizer", "sentencepiece", "Q8_0"),
                         ModelTest::Name);

TEST(WordMemoTest, AKnownWordIsNotTokenisedAgain) {
  const auto model = Must(Model::Load(ModelPath("llama")));
  WordMemo memo(1024);
  memo.Add(" planted", std::vector<Token>{5, 6, 7});
  const auto tokens = WordTokenizer(model->vocabulary()).Tokenize("A planted B", false, &memo);
  EXPECT_THAT(Must(tokens), testing::ElementsAre('A', 5, 6, 7, ' ', 'B'));
}

// The real vocabulary has merges that show any difference in how text is split.
TEST(PreTokenizerTest, EachThatIsTrustedReadsWordsApart) {
  const std::filesystem::path path = ModelPath("Q8_0");
  if (path.empty()) GTEST_SKIP();
  ASSERT_TRUE(InitializeLlama());
  for (const std::string_view name : kWordwisePreTokenizers) {
    SCOPED_TRACE(name);
    std::array<llama_model_kv_override, 2> overrides{};
    overrides[0].tag = LLAMA_KV_OVERRIDE_TYPE_STR;
    std::ranges::copy(std::string_view("tokenizer.ggml.pre"), overrides[0].key);
    std::ranges::copy(name, overrides[0].val_str);
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    params.kv_overrides = overrides.data();
    const llama_model_ptr model(llama_model_load_from_file(path.c_str(), params));
    ASSERT_NE(model, nullptr);
    ExpectAgreement(Vocabulary(model.get()), 40);
  }
}

}  // namespace
}  // namespace kvkeep
