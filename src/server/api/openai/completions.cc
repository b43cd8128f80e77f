// POST /v1/completions
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/endpoints.h"
#include "server/api/generation_fields.h"
#include "server/api/openai/openai_reply.h"
#include "server/api/openai/text_prompts.h"
#include "server/api/request_prompts.h"
#include "server/api/unsupported_parameters.h"
#include "server/generation/answer.h"
#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr int32_t kDefaultMaxTokens = 16;
constexpr size_t kMaxChoices = 1024;

void AddText(const ReplyPart& part, ReplyShape::Place /*place*/, int32_t& /*calls*/, Json& choice) {
  choice["text"] = part.Joined(ReplySpan::Kind::kText);
}

// Alternatives are keyed by text, so parts of characters are spelt as OpenAI does, to stay
// distinct.
std::string TokenText(const Vocabulary& vocabulary, Token token) {
  std::string piece = vocabulary.Piece(token);
  if (ToValidUtf8(piece) == piece) return piece;
  const std::vector<uint8_t> bytes(piece.begin(), piece.end());
  return fmt::format("bytes:\\x{:02x}", fmt::join(bytes, "\\x"));
}

Json FormatAlternatives(const ScoredToken& token, const Vocabulary& vocabulary) {
  Json top;
  const auto add = [&](const TokenLogprob& scored) {
    top.emplace(TokenText(vocabulary, scored.token), FiniteLogprob(scored.logprob));
  };
  std::ranges::for_each(token.sample.top, add);
  add(token.sample.chosen);
  return top;
}

constexpr std::array<ReplyShape::Column, 4> kLogprobs = {{
    {"text_offset",
     [](const ScoredToken& token, const Vocabulary&) { return Json(token.text_offset); }},
    {"token_logprobs",
     [](const ScoredToken& token, const Vocabulary&) {
       return Json(FiniteLogprob(token.sample.chosen.logprob));
     }},
    {"tokens",
     [](const ScoredToken& token, const Vocabulary& vocabulary) {
       return Json(TokenText(vocabulary, token.sample.chosen.token));
     }},
    {"top_logprobs", FormatAlternatives},
}};
constexpr ReplyShape kShape{"cmpl-", "text_completion", "text_completion", AddText, kLogprobs};

}  // namespace

Status ServeCompletion(const ServedModel& model, const Call& call, const Field& body) {
  RejectAnthropicParameters(body);
  GenerationRequest request = ReadGenerationRequest(
      body, kDefaultMaxTokens, model.engine.options().max_num_seqs, model.defaults);
  ReadLogitBias(body["logit_bias"], model.vocabulary.size(), request);
  if (!body["logprobs"].Equals("false")) {
    request.reply.sampling.top_logprobs = body["logprobs"].Integer(0, kMaxTopLogprobs);
  }
  Status read = AddTextPrompts(body, PromptsFor(model, call, body), request);
  if (!read) return read;
  if (request.num_choices() > kMaxChoices) {
    body["n"].Reject(
        fmt::format("times the number of prompts is over the limit of {}", kMaxChoices));
  }
  return body.status().map([&] { Answer(model, std::move(request), OpenAiFormat(kShape), call); });
}

}  // namespace kvkeep
