#include "lib/json/json.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "lib/json/field.h"

namespace kvkeep {
namespace {

using testing::HasSubstr;

std::string Nested(size_t depth) { return std::string(depth, '[') + std::string(depth, ']'); }

TEST(JsonTest, AgreesWithTheLibrarysParser) {
  for (const char* text : {R"({"z":1,"a":[1,-2,3.5,{"b":null},[]],"m":{},"t":true,"s":"é\n"})",
                           R"({"a":1,"b":2,"a":{"c":[3]},"d":4})", "18446744073709551615",
                           "\xEF\xBB\xBF\r\n{ \"a\" : 1 }\r\n"}) {
    EXPECT_EQ(ToText(ParseJson(text).value()), Json::parse(text).dump());
  }
}

TEST(JsonTest, RefusesWhatIsPastItsLimits) {
  EXPECT_TRUE(ParseJson(Nested(kMaxJsonDepth)));
  EXPECT_THAT(ParseJson(Nested(kMaxJsonDepth + 1)).error().message, HasSubstr("64 levels"));
  std::string many = "[";
  for (size_t i = 0; i < kMaxJsonValues; ++i) many += "0,";
  EXPECT_THAT(ParseJson(many + "0]").error().message, HasSubstr("2000000 JSON values"));
}

TEST(JsonTest, ErrorsGiveThePlaceAndNeverQuoteTheInput) {
  for (const char* text : {"", R"({"a": "secret\q"})", "\"secret\xFF\"", R"("secret\ud80")",
                           "[1]secret", "9876e999"}) {
    EXPECT_THAT(ParseJson(text).error().message,
                testing::AllOf(HasSubstr("not valid JSON near byte"),
                               testing::Not(testing::ContainsRegex("secret|9876"))));
  }
}

TEST(JsonTest, HalfOfASurrogatePairIsTheReplacementCharacter) {
  EXPECT_EQ(ParseJson(R"("a\ud83c... \uDF89")").value(), "a\uFFFD... \uFFFD");
  EXPECT_EQ(ParseJson(R"("\ud83c\ud83c\udf89\udf89\ud83c\u0041")").value(),
            "\uFFFD\U0001F389\uFFFD\uFFFDA");
  EXPECT_EQ(ParseJson(R"("\\ud83c\\\ud83c")").value(), "\\ud83c\\\uFFFD");
  EXPECT_FALSE(ParseJson(R"("\ud83c\)"));
}

TEST(FieldTest, NullIsAbsentAndWholeFloatsAreIntegers) {
  const Json document = ParseJson(R"({"a":null,"b":16.0})").value();
  const Field body(document);
  EXPECT_EQ(body["a"].String(), std::nullopt);
  EXPECT_EQ(body["a"]["below"].Bool(), std::nullopt);
  EXPECT_EQ(body["b"].Integer(0, 16), 16);
  EXPECT_TRUE(body.status());
}

TEST(FieldTest, IntegersNeverWrapOrRound) {
  for (const char* text : {"9223372036854775808", "1e19", "-1e19", "1.5", "true", R"("1")"}) {
    const Json document = ParseJson(text).value();
    const Field field(document);
    EXPECT_EQ(field.Integer(INT64_MIN, INT64_MAX), std::nullopt) << text;
    EXPECT_FALSE(field.status());
  }
}

TEST(FieldTest, TheFirstErrorNamesItsPlace) {
  const Json document = ParseJson(R"({"list":[{},{"size":3}]})").value();
  const Field body(document);
  body["list"][1]["size"].Number(0, 2);
  body["other"].Required();
  EXPECT_EQ(body.status().error().field, "list[1].size");
  EXPECT_EQ(body.status().error().message, "'list[1].size' must be a number from 0 to 2.");
}

}  // namespace
}  // namespace kvkeep
