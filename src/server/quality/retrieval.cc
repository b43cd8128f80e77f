#include "server/quality/retrieval.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <string>
#include <utility>

#include "server/quality/formats.h"
#include "server/quality/loss.h"
#include "server/quality/pass.h"

namespace kvkeep::quality {
namespace {

using Question = Haystack::Question;

constexpr auto kLockers = std::to_array<std::string_view>(
    {"tiger", "violin", "glacier", "pepper", "rocket", "walnut", "dragon", "lantern", "compass",
     "falcon", "marble", "cactus", "trumpet", "dolphin", "saddle", "volcano"});

Result<Question> MakeQuestion(std::string_view locker, uint32_t code, const Tokenizer& tokenize) {
  const std::string cue = fmt::format("\nThe code of the {} locker is", locker);
  const Result<std::vector<Token>> asked = tokenize(cue);
  if (!asked) return Fail(asked.error());
  return tokenize(fmt::format("{} {}", cue, code)).map([&](std::vector<Token> tokens) {
    const auto common = std::ranges::mismatch(tokens, *asked).in1 - tokens.begin();
    return Question{std::move(tokens), std::max(static_cast<int32_t>(common), 1)};
  });
}

void Score(const Question& question, const LogitRows& rows, Retrieval& retrieval) {
  bool found = true;
  double log_probability = 0;
  for (size_t index = question.answer_begin; index < question.tokens.size(); ++index) {
    const Prediction prediction(rows[index - 1]);
    found = found && prediction.top() == question.tokens[index];
    log_probability += prediction.LogProbability(rows[index - 1], question.tokens[index]);
  }
  retrieval.found += found ? 1 : 0;
  retrieval.probability += std::exp(log_probability) / retrieval.facts;
}

}  // namespace

Result<Haystack> MakeHaystack(const Text& filler, int32_t max_tokens, const Tokenizer& tokenize) {
  const Result<std::vector<Token>> ending = tokenize(".\n");
  if (!ending) return Fail(ending.error());
  Haystack haystack{.max_tokens = max_tokens};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same codes in every run.
  int64_t fact_tokens = 0;
  int64_t longest = 0;
  for (const std::string_view locker : kLockers) {
    Result<Question> question = MakeQuestion(locker, 10'000 + random() % 90'000, tokenize);
    if (!question) return Fail(question.error());
    const int64_t size = std::ssize(question->tokens) + std::ssize(*ending);
    if (fact_tokens + size + std::max(longest, size) > max_tokens / 2) break;
    fact_tokens += size;
    longest = std::max(longest, size);
    haystack.questions.push_back(std::move(*question));
  }
  if (haystack.questions.empty()) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("{} tokens are too few for the retrieval test", max_tokens));
  }

  std::vector<Token>& tokens = haystack.tokens;
  const int64_t run_tokens =
      (max_tokens - fact_tokens - longest) / (std::ssize(haystack.questions) + 1);
  size_t next = 0;
  const auto fill = [&] {
    for (int64_t count = 0; count < run_tokens; ++count) {
      if (next == filler.tokens.size()) next = filler.begins_with_bos ? 1 : 0;
      tokens.push_back(filler.tokens[next++]);
    }
  };
  for (const Question& question : haystack.questions) {
    fill();
    tokens.insert(tokens.end(), question.tokens.begin(), question.tokens.end());
    tokens.insert(tokens.end(), ending->begin(), ending->end());
  }
  fill();
  return haystack;
}

Result<Retrieval> Retrieve(Executor& executor, const Haystack& haystack, const Progress& progress) {
  Pass pass(executor, haystack.max_tokens);
  const auto length = static_cast<int32_t>(haystack.tokens.size());
  const int32_t step_tokens = executor.info().max_step_tokens;
  const std::string setting = Describe(FormatsOf(executor.info().layout));
  for (int32_t begin = 0; begin < length; begin += step_tokens) {
    progress(fmt::format("Retrieval with {}: token {} of {}", setting, begin, length));
    const auto ran = pass.Run(haystack.tokens, {begin, std::min(begin + step_tokens, length)});
    if (!ran) return Fail(ran.error());
  }
  Retrieval retrieval{.facts = static_cast<int32_t>(haystack.questions.size())};
  for (const Question& question : haystack.questions) {
    const Result<LogitRows> rows = pass.Run(question.tokens, length, /*wants_logits=*/true);
    if (!rows) return Fail(rows.error());
    Score(question, *rows, retrieval);
  }
  return retrieval;
}

}  // namespace kvkeep::quality
