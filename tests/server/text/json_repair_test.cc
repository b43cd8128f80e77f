#include "server/text/json_repair.h"

#include <gtest/gtest.h>

#include <array>
#include <nlohmann/json.hpp>
#include <random>

namespace kvkeep {
namespace {

TEST(JsonRepairTest, MendsWhatHasOneMeaning) {
  for (const auto& [written, meant] : std::vector<std::array<std::string, 2>>{
           {R"({"a": True, "b": [False, None]})", R"({"a": true, "b": [false, null]})"},
           {R"({"a": [1, 2, ], "b": {"c": 3,}, })", R"({"a": [1, 2], "b": {"c": 3}})"},
           {R"({'a': 'say "it\'s"'})", R"({"a": "say \"it's\""})"},
           {"\n{} ", "\n{} "},
           {R"({city: "Paris"})", R"({"city": "Paris"})"},
           {"{\"a\": \"x\n\ty\x01\"}", R"({"a": "x\n\ty\u0001"})"},
           {R"({"a": "\d+\"\users", "b": "\n"})", R"({"a": "\\d+\"\\users", "b": "\n"})"},
           {R"({"a": "C:\dir"})", R"({"a": "C:\\dir"})"},
           {R"({"a": "C:\temp\new\dir\bin\", "b": "\n"})",
            R"({"a": "C:\\temp\\new\\dir\\bin\\", "b": "\n"})"},
           {R"({"a": "\ud83e\ud83e\udd99\udd99\ud83e"})",
            R"({"a": "\ufffd\ud83e\udd99\ufffd\ufffd"})"}}) {
    EXPECT_EQ(RepairJsonObject(written), meant);
  }
}

TEST(JsonRepairTest, GuessesAtNothing) {
  for (const char* written :
       {R"({"a": 1 "b": 2})", R"({"a": Paris})", R"({"a": "say "hi""})", R"({"a": [1})",
        R"({"a": })", R"({"a": 1,, "b": 2})", R"({"a": 1)", R"({"a": 1e999})", "{},", "[1]",
        R"({"a": "src\main\test"})", R"({"a": "\bfoo\d"})", R"({"a": "\\host\dir"})"}) {
    EXPECT_EQ(RepairJsonObject(written), std::nullopt) << written;
  }
}

TEST(JsonRepairTest, GivesOnlyJsonAndLeavesJsonAlone) {
  const std::array kInString = {"a",    "C:",   "\\", "\\n", "\\\"", "\\\\", "\\u",
                                "d83e", "dd99", "é",  "\n",  "'",    "\"",   "\", \"b\": \""};
  const std::array kInArray = {"1", "-", ".5", "True", "null", ",",
                               ",", " ", "[",  "]",    "{}",   "'a'"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int valid = 0;
  int mended = 0;
  for (int round = 0; round < 6000; ++round) {
    const bool in_string = round % 2 == 0;
    std::string text = in_string ? R"({"a": ")" : R"({"a": [)";
    for (size_t count = random() % 6; count > 0; --count) {
      text +=
          in_string ? kInString[random() % kInString.size()] : kInArray[random() % kInArray.size()];
    }
    text += in_string ? "\"}" : "]}";
    const std::optional<std::string> json = RepairJsonObject(text);
    if (nlohmann::ordered_json::accept(text)) {
      ASSERT_EQ(json, text);
      ++valid;
    } else if (json) {
      ASSERT_TRUE(nlohmann::ordered_json::accept(*json)) << text;
      ++mended;
    }
  }
  EXPECT_GT(valid, 1000);
  EXPECT_GT(mended, 500);
}

}  // namespace
}  // namespace kvkeep
