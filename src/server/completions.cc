// POST /v1/completions
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "chat/utf8.h"
#include "server/answer.h"
#include "server/endpoints.h"
#include "server/generation_fields.h"
#include "server/openai_reply.h"
#include "server/request_prompts.h"
#include "server/text_prompts.h"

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

Json FormatLogprobs(std::span<const ScoredToken> tokens, const Vocabulary& vocabulary) {
  Json logprobs;
  for (const auto& [sample, text_offset] : tokens) {
    const std::string text = TokenText(vocabulary, sample.chosen.token);
    Json top;
    for (const auto& [token, logprob] : sample.top) {
      top.emplace(TokenText(vocabulary, token), FiniteLogprob(logprob));
    }
    top.emplace(text, FiniteLogprob(sample.chosen.logprob));
    logprobs["text_offset"].push_back(text_offset);
    logprobs["token_logprobs"].push_back(FiniteLogprob(sample.chosen.logprob));
    logprobs["tokens"].push_back(text);
    logprobs["top_logprobs"].push_back(std::move(top));
  }
  return logprobs;
}

constexpr ReplyShape kShape{"cmpl-", "text_completion", "text_completion", AddText, FormatLogprobs};

}  // namespace

Status ServeCompletion(const ServedModel& model, const Call& call, const Field& body) {
  GenerationRequest request =
      ReadGenerationRequest(body, kDefaultMaxTokens, model.engine.options().max_num_seqs);
  ReadLogitBias(body["logit_bias"], model.vocabulary.size(), request);
  if (!body["logprobs"].Equals("false")) {
    request.reply.sampling.top_logprobs = body["logprobs"].Integer(0, kMaxTopLogprobs);
  }
  Status read = AddTextPrompts(body, PromptsFor(model, call.tenant.name, body), request);
  if (!read) return read;
  if (request.num_choices() > kMaxChoices) {
    body["n"].Reject(
        fmt::format("times the number of prompts is over the limit of {}", kMaxChoices));
  }
  return body.status().map([&] { Answer(model, std::move(request), OpenAiFormat(kShape), call); });
}

}  // namespace kvkeep
