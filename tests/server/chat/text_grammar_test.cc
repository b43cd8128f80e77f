// A client's regex or grammar is judged by all the short texts that libllama then lets through.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <array>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "server/chat/reply_grammar.h"
#include "server/llama/grammar_sampler.h"

namespace kvkeep {
namespace {

using Language = std::set<std::string>;
using FormKind = TextForm::Kind;

constexpr size_t kLongestText = 5;

Result<Grammar> GrammarOfForm(FormKind kind, std::vector<std::string> texts) {
  return ReplyGrammar({}, {.text = TextForm{kind, "form", std::move(texts)}});
}

std::string RefusalOfForm(FormKind kind, const std::string& text) {
  const Result<Grammar> grammar = GrammarOfForm(kind, {text});
  return grammar ? "" : grammar.error().message;
}

// Those of up to kLongestText bytes of `alphabet`. The first tokens are the bytes.
Language ShortTexts(const Grammar& grammar, std::string_view alphabet = "abc") {
  static const VocabularyFile model = LoadVocabulary(KVKEEP_TEST_MODELS "/llama.gguf").value();
  const Token end = model.vocabulary.size() - 1;
  Language found;
  for (std::vector<std::string> begun = {""}; !begun.empty();) {
    const std::string text = begun.back();
    begun.pop_back();
    GrammarSampler sampler = GrammarSampler::Create(model.vocabulary, grammar.gbnf).value();
    for (const unsigned char byte : text) EXPECT_TRUE(sampler.Accept(byte));
    std::vector<Token> next = {end};
    if (text.size() < kLongestText) {
      for (const unsigned char byte : alphabet) next.push_back(byte);
    }
    sampler.Filter(next);
    for (const Token token : next) {
      token == end ? void(found.insert(text)) : begun.push_back(text + static_cast<char>(token));
    }
  }
  return found;
}

Language TextsOfForm(FormKind kind, std::vector<std::string> texts,
                     std::string_view alphabet = "abc") {
  return ShortTexts(GrammarOfForm(kind, std::move(texts)).value(), alphabet);
}

TEST(TextGrammar, AChoiceOrARegexIsTheWholeTextAndNotJsons) {
  EXPECT_EQ(TextsOfForm(FormKind::kChoice, {"a", "ab", "\"\n", "", "a"}, "ab\"\n\\"),
            (Language{"a", "ab", "\"\n", ""}));
  EXPECT_EQ(TextsOfForm(FormKind::kRegex, {R"(a{2,3}|"[^a"\\]?)"}, "a\"\n\\"),
            (Language{"aa", "aaa", "\"", "\"\n"}));
  EXPECT_EQ(TextsOfForm(FormKind::kRegex, {""}), Language{""});
}

TEST(TextGrammar, ARegexHasAPatternsFlagAndPythonsCounts) {
  EXPECT_EQ(TextsOfForm(FormKind::kRegex, {"(?i)a|b"}, "aAB"), (Language{"a", "A", "B"}));
  EXPECT_EQ(TextsOfForm(FormKind::kRegex, {"a{,2}|{,"}, "a{,"), (Language{"", "a", "aa", "{,"}));
  EXPECT_EQ(TextsOfForm(FormKind::kRegex, {"aaaab{,}"}), (Language{"aaaa", "aaaab"}));
  EXPECT_THAT(RefusalOfForm(FormKind::kRegex, "a{2}{3}"), testing::HasSubstr("nothing to repeat"));
}

TEST(TextGrammar, ReadsGbnf) {
  const std::string grammar = R"(# A comment.
      root ::= first-1 |  # The rule goes on.
               "#\"" [^\x00-\u0062d-\U0010FFFF]{2} | ( "\n" | "é" ) | [b-]{ 0, 1 } "c"{4,}
      first-1 ::= "a" .)";
  EXPECT_EQ(
      TextsOfForm(FormKind::kGrammar, {grammar}, "abc#\"\n"),
      (Language{"aa", "ab", "ac", "a#", "a\"", "a\n", "#\"cc", "\n", "cccc", "bcccc", "ccccc"}));
}

TEST(TextGrammar, ReadsLark) {
  EXPECT_EQ(TextsOfForm(FormKind::kGrammar, {"start: \"a\" rest?\nrest: /[bc]/"}),
            (Language{"a", "ab", "ac"}));
}

TEST(TextGrammar, LarksRulesMayRecur) {
  EXPECT_EQ(TextsOfForm(FormKind::kGrammar, {R"(start: "a" start "b" | /[^ab]/)"}),
            (Language{"c", "acb", "aacbb"}));
  EXPECT_EQ(TextsOfForm(FormKind::kGrammar, {"start: list\nlist: list \"b\" | \"aaa\""}),
            (Language{"aaa", "aaab", "aaabb"}));
  for (const char* grammar : {R"g(start: sum
                                  sum: sum ("+" | "-") product | product
                                  product: product "*" atom | atom
                                  atom: NUMBER | "(" sum ")"
                                  %import common (NUMBER, WS)
                                  %ignore WS)g",
                              R"g(start: value
                                  value: object | "[" [value ("," value)*] "]" | STRING | "null"
                                  object: "{" [pair ("," pair)*] "}"
                                  pair: STRING ":" value
                                  %import common.ESCAPED_STRING -> STRING
                                  %ignore " ")g",
                              "start: /(?!b)./"}) {
    EXPECT_EQ(RefusalOfForm(FormKind::kGrammar, grammar), "") << grammar;
  }
}

TEST(TextGrammar, TakesTheUsualRecursiveGrammars) {
  for (const char* grammar : {R"(root ::= "a" root "b" | "a" root "c" | "a")",

                              R"g(root ::= (sum "=" space term "\n")+
               sum ::= sum [-+] term | term
               term ::= [a-z] [a-z0-9]* space | [0-9]+ space | "(" space sum ")" space
               space ::= ([ \t\n] space)?)g",
                              R"g(root ::= object
               value ::= object | array | string | "-"? [0-9]+ ("." [0-9]+)? ws | "null" ws
               object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
               array ::= "[" ws (value ("," ws value)*)? "]" ws
               string ::= "\"" ([^"\\] | "\\" ["\\n])* "\"" ws
               ws ::= | " " | "\n" [ \t]{0,20})g"}) {
    EXPECT_EQ(RefusalOfForm(FormKind::kGrammar, grammar), "");
  }
}

TEST(TextGrammar, ARefusalNamesItsCause) {
  std::string doubling = "root ::= r0\n";
  for (int i = 0; i < 40; ++i) doubling += fmt::format("r{0} ::= r{1} r{1}\n", i, i + 1);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"other ::= \"a\"", "lacks the rule 'root'"},
      {"root ::= other", "lacks the rule 'other'"},
      {"", "has no rule 'start'"},
      {R"(start: "a" start "b" | /(?!a)./)", "a lookahead beside recursive rules"},
      {R"(start: "a" start "a" | "b" start "b" | "")", "'start' that is ambiguous"},
      {"\"a\" root ::= \"a\"", "must be GBNF, and have a rule, as in 'name ::= ...' in line 1"},
      {"root ::= \"a\"\nroot ::= \"b\"", "not defined yet in line 2"},
      {"root ::= \"a", "the end of a string"},
      {"root ::= \"\\q\"", "a known escape"},
      {"root ::= \"a\"{3,2}", "counts"},
      {"root ::= <think>", "a string, a class"},
      {"root ::= " + std::string(100'000, '('), "32 levels"},
      {"root ::= root", "matches no text"},
      {"root ::= b \"a\" | \"c\" \n b ::= root \"b\"", "begins with itself"},
      {R"(root ::= "a" root "a" | "b" root "b" | "")", "'root' that is ambiguous"},
      {doubling + "r40 ::= \"a\"", "too complex"},
      {std::string(300'000, ' '), "over the limit"}};
  for (const auto& [grammar, cause] : cases) {
    EXPECT_THAT(RefusalOfForm(FormKind::kGrammar, grammar), testing::HasSubstr(cause));
  }
  EXPECT_EQ(RefusalOfForm(FormKind::kRegex, "a)|(b"), "'form' has a ')' with no '('.");
  EXPECT_EQ(RefusalOfForm(FormKind::kRegex, "a^"), "'form' matches no text.");
}

// [rule][alternative], in which a digit is a rule and a letter is itself.
using PlainGrammar = std::array<std::vector<std::string>, 3>;

Language ShortJoins(const Language& heads, const Language& tails) {
  Language joins;
  for (const std::string& head : heads) {
    for (const std::string& tail : tails) {
      if (head.size() + tail.size() <= kLongestText) joins.insert(head + tail);
    }
  }
  return joins;
}

Language Derivable(const PlainGrammar& grammar) {
  std::array<Language, 3> known;
  for (std::array<Language, 3> before = {Language{"?"}}; std::exchange(before, known) != known;) {
    for (size_t rule = 0; rule < grammar.size(); ++rule) {
      for (const std::string& alternative : grammar[rule]) {
        Language heads = {""};
        for (const char symbol : alternative) {
          const Language tails = symbol < 'a' ? known[symbol - '0'] : Language{{symbol}};
          heads = ShortJoins(heads, tails);
        }
        known[rule].merge(heads);
      }
    }
  }
  return known[0];
}

TEST(TextGrammar, ARandomGrammarIsRefusedOrKeepsItsLanguage) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int32_t taken = 0;
  for (int32_t trial = 0; trial < 400; ++trial) {
    PlainGrammar plain;
    std::string gbnf = "root ::= r0";
    for (size_t rule = 0; rule < plain.size(); ++rule) {
      gbnf += fmt::format("\nr{} ::=", rule);
      plain[rule].resize(1 + random() % 3);
      for (std::string& alternative : plain[rule]) {
        if (&alternative != plain[rule].data()) gbnf += " |";
        for (size_t length = random() % 4; length > 0; --length) {
          alternative += "abcabc012"[random() % 9];
          const char symbol = alternative.back();
          gbnf += symbol < 'a' ? fmt::format(" r{}", symbol) : fmt::format(" \"{}\"", symbol);
        }
      }
    }
    const Result<Grammar> grammar = GrammarOfForm(FormKind::kGrammar, {gbnf});
    if (!grammar) continue;
    ++taken;
    ASSERT_EQ(ShortTexts(*grammar), Derivable(plain)) << gbnf;
  }
  EXPECT_GT(taken, 200);
}

}  // namespace
}  // namespace kvkeep
