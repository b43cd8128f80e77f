#include "lib/plan/module_patterns.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <string_view>

#include "lib/plan/name_regex.h"

namespace kvkeep::plan {
namespace {

constexpr std::string_view kModulePath = "layers.12.mlp.gate_proj";

std::optional<bool> RegexMatches(std::string_view pattern) {
  int64_t steps = 1'000'000;
  return NameMatcher(kModulePath, steps).Matches(pattern);
}

bool IsNamedBy(std::string_view pattern,
               ModulePatterns::Reach reach = ModulePatterns::Reach::kSubtree) {
  ModulePatterns patterns;
  patterns.Add(pattern, reach);
  return patterns.Find({{"model."}, {std::string(kModulePath)}}).value().has_value();
}

TEST(NameRegexTest, MatchesFromTheStartAsPythonDoes) {
  for (const char* pattern :
       {"", "lay", ".*gate", ".*proj$", R"(layers\.\d+\.mlp)", R"(^layers\.(?:3|12)\.)",
        R"(.*\.[0-9]{2}\.)", R"(.*?(up|gate)_\w+$)", R"(layers\.[^.]{1,}\.m)", "x|l(a|b)?y",
        "(?!.*attn).*mlp", "(?=.*gate)l", "(l|a|y|e|r)*s", R"([\w.-]+$)", R"(\D+1)"}) {
    EXPECT_EQ(RegexMatches(pattern), true) << pattern;
  }
  for (const char* pattern : {"gate", ".*gate$", R"(layers\.1\.)", R"(.*\.\d{3})", "(?!.*mlp).*",
                              R"(layers\.\d{,1}\.)", "[^l]", ".+^l", "l{2,}"}) {
    EXPECT_EQ(RegexMatches(pattern), false) << pattern;
  }
}

TEST(NameRegexTest, WhatItCannotReadIsNoAnswer) {
  for (const char* pattern : {"(", "a)", "[a", "*a", "a{2", "a{3,2}", "\\", R"((a)\1)", "(?<!a)"}) {
    EXPECT_EQ(RegexMatches(pattern), std::nullopt) << pattern;
  }
  EXPECT_EQ(RegexMatches(std::string(10'000, '(') + std::string(10'000, ')')), std::nullopt);
}

TEST(NameRegexTest, NoPatternTakesMoreThanItsSteps) {
  EXPECT_EQ(RegexMatches("(.*)*(.|.)*#"), false);
  EXPECT_EQ(RegexMatches("((){2000000000}){2000000000}"), std::nullopt);
}

TEST(ModulePatternsTest, ANameOrAGlobCoversWholeParts) {
  for (const char* pattern :
       {"model.layers.12.mlp.gate_proj", "language_model.model.layers.12", "mlp", "gate_proj",
        " layers.12.mlp.gate_proj.weight ", "model.language_model.layers.1*", "model.layers.*.mlp",
        "*.mlp.*", ".*gate_proj", R"(re:model\.layers\.1)"}) {
    EXPECT_TRUE(IsNamedBy(pattern)) << pattern;
  }
  for (const char* pattern : {"model.layers.1", "gate", "mlp.gate", "model.layers.1.*", "*.gate",
                              "mtp.layers.12*", "model.visual.layers.12.mlp", "re:mlp", ""}) {
    EXPECT_FALSE(IsNamedBy(pattern)) << pattern;
  }
  EXPECT_TRUE(IsNamedBy("model.layers.12.mlp.gate_proj", ModulePatterns::Reach::kModule));
  EXPECT_FALSE(IsNamedBy("model.layers.12.mlp", ModulePatterns::Reach::kModule));
}

TEST(ModulePatternsTest, TheFirstMatchWinsAndTheIdleAreListed) {
  ModulePatterns patterns;
  for (const char* pattern : {"self_attn", "re:.*proj", "mlp"}) patterns.Add(pattern);
  EXPECT_EQ(patterns.Find({{"model."}, {std::string(kModulePath)}}).value(), 1);
  EXPECT_THAT(patterns.Unused(), testing::ElementsAre("self_attn"));
}

}  // namespace
}  // namespace kvkeep::plan
