// POST /v1/chat/completions
#include <nlohmann/json.hpp>
#include <utility>

#include "server/answer.h"
#include "server/chat_prompt.h"
#include "server/endpoints.h"
#include "server/openai_request.h"
#include "server/word_memos.h"

namespace kvkeep {
namespace {

void AddMessage(const std::string& text, ReplyShape::Place place, Json& choice) {
  Json& message = choice[place == ReplyShape::Place::kWholeReply ? "message" : "delta"];
  if (place != ReplyShape::Place::kLaterChunk) message["role"] = "assistant";
  message["content"] = text;
}

Json FormatToken(const TokenLogprob& scored, const Vocabulary& vocabulary) {
  const std::string piece = vocabulary.Piece(scored.token);
  return {{"token", piece},
          {"logprob", FiniteLogprob(scored.logprob)},
          {"bytes", std::vector<uint8_t>(piece.begin(), piece.end())}};
}

Json FormatChatLogprobs(std::span<const ScoredToken> tokens, const Vocabulary& vocabulary) {
  Json logprobs;
  for (const ScoredToken& token : tokens) {
    Json entry = FormatToken(token.sample.chosen, vocabulary);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const TokenLogprob& other : token.sample.top)
      top.push_back(FormatToken(other, vocabulary));
    logprobs["content"].push_back(std::move(entry));
  }
  return logprobs;
}

constexpr ReplyShape kChatShape{"chatcmpl-", "chat.completion", "chat.completion.chunk", AddMessage,
                                FormatChatLogprobs};

std::optional<int32_t> ReadTopLogprobs(const Field& body) {
  const auto top =
      static_cast<int32_t>(body["top_logprobs"].Integer(0, kMaxTopLogprobs).value_or(0));
  if (body["logprobs"].Bool().value_or(false)) return top;
  if (top > 0) body["top_logprobs"].Reject("needs 'logprobs' to be true");
  return std::nullopt;
}

}  // namespace

Status ServeChatCompletion(const ServedModel& model, const Call& call, const Field& body) {
  GenerationRequest request = ReadGenerationRequest(body, /*default_max_tokens=*/INT32_MAX,
                                                    model.engine.options().max_num_seqs);
  request.reply.sampling.top_logprobs = ReadTopLogprobs(body);
  return AddPrompt(ReadChatPrompt(body, PromptsFor(model, call.tenant.name, body)), "messages",
                   model.prompts, request)
      .map([&] { Answer(model, std::move(request), kChatShape, call); });
}

}  // namespace kvkeep
