#include "server/text/resume_points.h"

#include <gmock/gmock.h>

#include <string>

#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

using testing::ElementsAre;

// In the generated model, each capital letter is a token.
std::vector<int32_t> PointsOf(const std::string& prompt, std::string_view system_text = "") {
  static const auto model = Must(Model::Load(ModelPath("llama")));
  const Vocabulary& vocabulary = model->vocabulary();
  return FindResumePoints(vocabulary, Must(vocabulary.Tokenize(prompt, /*add_special=*/false)),
                          system_text);
}

TEST(ResumePoints, AreTheEndsOfTheFirstTurnAndOfTheLastThree) {
  std::string chat;
  EXPECT_THAT(PointsOf("ABC"), ElementsAre());
  for (int turn = 0; turn < 7; ++turn) chat += "ABCDEFGHI<|im_end|>";
  EXPECT_THAT(PointsOf(chat + "ABC"), ElementsAre(10, 50, 60, 70));
}

TEST(ResumePoints, IncludeTheEndOfASystemTextThatSharesItsTurn) {
  EXPECT_THAT(PointsOf("XYABCQQ<|im_end|>", " ABC\n"), ElementsAre(8, 5));
  EXPECT_THAT(PointsOf("XYABCQQ<|im_end|>", "ABD"), ElementsAre(8));
  const std::string repetitive(200, 'A');
  EXPECT_THAT(PointsOf(repetitive + "QQ", repetitive), ElementsAre(200));
}

}  // namespace
}  // namespace kvkeep
