// Grammars are judged by libllama's sampler, on a vocabulary whose first tokens are the bytes.
#pragma once

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "server/chat/reply_grammar.h"
#include "server/llama/grammar_sampler.h"
#include "server/llama/model.h"

namespace kvkeep {

using Texts = std::vector<std::string>;

class SchemaGrammarTest : public testing::Test {
 protected:
  static Result<std::string> Compile(const std::string& schema, bool strict = true) {
    const auto parsed = nlohmann::ordered_json::parse(schema);
    return ReplyGrammar({}, {.json = JsonSchema{&parsed, "s", strict}})
        .map([](const Grammar& grammar) { return grammar.gbnf; });
  }

  static std::string Refusal(const std::string& schema) {
    const Result<std::string> grammar = Compile(schema);
    return grammar ? "" : grammar.error().message;
  }

  bool Matches(const std::string& grammar, const std::string& text) const {
    GrammarSampler sampler = GrammarSampler::Create(model_->vocabulary(), grammar).value();
    std::vector<Token> tokens;
    for (const unsigned char byte : text) tokens.push_back(byte);
    tokens.push_back(model_->vocabulary().size() - 1);  // The end token.
    return std::ranges::all_of(tokens, [&](Token token) {
      std::vector<Token> allowed = {token};
      sampler.Filter(allowed);
      return !allowed.empty() && sampler.Accept(token);
    });
  }

  void Expect(const std::string& schema, const Texts& valid, const Texts& invalid,
              bool strict = true) const {
    const Result<std::string> grammar = Compile(schema, strict);
    ASSERT_TRUE(grammar) << grammar.error().message;
    for (const std::string& text : valid) EXPECT_TRUE(Matches(*grammar, text)) << schema << text;
    for (const std::string& text : invalid) EXPECT_FALSE(Matches(*grammar, text)) << schema << text;
  }

  void ExpectStrictOrNot(const std::string& schema, const Texts& valid,
                         const Texts& invalid) const {
    for (const bool strict : {true, false}) Expect(schema, valid, invalid, strict);
  }

  // The reply of a model that takes the first character of `liking` that it may, and else any but a
  // quote. Nothing if it is not over within `most` characters.
  std::optional<std::string> ReplyOfRepeater(const std::string& grammar, const std::string& liking,
                                             size_t most) const {
    GrammarSampler sampler = GrammarSampler::Create(model_->vocabulary(), grammar).value();
    const auto first_allowed = [&](std::string_view characters) {
      std::vector<Token> allowed(characters.begin(), characters.end());
      sampler.Filter(allowed);
      return allowed.empty() ? std::nullopt : std::optional(allowed[0]);
    };
    for (std::string text; text.size() < most;) {
      std::optional<Token> token = first_allowed(liking);
      if (!token) token = first_allowed("@.:/-0123456789abchlpstDHMPSTZ=\"");
      if (!token) return Matches(grammar, text) ? std::optional(text) : std::nullopt;
      EXPECT_TRUE(sampler.Accept(*token));
      text += static_cast<char>(*token);
    }
    return std::nullopt;
  }

 private:
  const std::unique_ptr<Model> model_ = Model::Load(KVKEEP_TEST_MODELS "/llama.gguf").value();
};

}  // namespace kvkeep
