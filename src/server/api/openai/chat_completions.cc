// POST /v1/chat/completions
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/chat_request.h"
#include "server/api/endpoints.h"
#include "server/api/generation_fields.h"
#include "server/api/openai/openai_chat.h"
#include "server/api/openai/openai_demand.h"
#include "server/api/openai/openai_reply.h"
#include "server/api/request_prompts.h"
#include "server/api/unsupported_parameters.h"
#include "server/generation/answer.h"

namespace kvkeep {
namespace {

void AddCalls(const ReplyPart& part, bool whole, int32_t& calls, Json& message) {
  for (const auto& [kind, text] : part.spans) {
    if (kind == ReplySpan::Kind::kCall) {
      Json call = {{"id", RandomId("call_")},
                   {"type", "function"},
                   {"function", {{"name", text}, {"arguments", ""}}}};
      if (!whole) call["index"] = calls;
      message["tool_calls"].push_back(std::move(call));
      ++calls;
    } else if (kind == ReplySpan::Kind::kArguments) {
      Json& listed = message["tool_calls"];
      if (listed.empty()) listed.push_back(Json{{"index", calls - 1}});
      listed.back()["function"]["arguments"] = text;
    }
  }
}

void AddMessage(const ReplyPart& part, ReplyShape::Place place, int32_t& calls, Json& choice) {
  const bool whole = place == ReplyShape::Place::kWholeReply;
  Json& message = choice[whole ? "message" : "delta"];
  if (place != ReplyShape::Place::kLaterChunk) message["role"] = "assistant";
  const std::string text = part.Joined(ReplySpan::Kind::kText);
  const std::string reasoning = part.Joined(ReplySpan::Kind::kReasoning);
  message["content"] = text;
  if (!reasoning.empty()) message["reasoning_content"] = reasoning;
  AddCalls(part, whole, calls, message);
  if (text.empty() && message.contains("tool_calls")) message["content"] = nullptr;
}

Json FormatToken(const TokenLogprob& scored, const Vocabulary& vocabulary) {
  const std::string piece = vocabulary.Piece(scored.token);
  return {{"token", piece},
          {"logprob", FiniteLogprob(scored.logprob)},
          {"bytes", std::vector<uint8_t>(piece.begin(), piece.end())}};
}

Json FormatChatLogprobs(const ScoredToken& token, const Vocabulary& vocabulary) {
  Json entry = FormatToken(token.sample.chosen, vocabulary);
  Json& top = entry["top_logprobs"] = Json::array();
  for (const TokenLogprob& other : token.sample.top) top.push_back(FormatToken(other, vocabulary));
  return entry;
}

constexpr std::array<ReplyShape::Column, 1> kChatLogprobs = {{{"content", FormatChatLogprobs}}};
constexpr ReplyShape kChatShape{"chatcmpl-", "chat.completion", "chat.completion.chunk", AddMessage,
                                kChatLogprobs};

std::optional<int32_t> ReadTopLogprobs(const Field& body) {
  const auto top =
      static_cast<int32_t>(body["top_logprobs"].Integer(0, kMaxTopLogprobs).value_or(0));
  if (body["logprobs"].Bool().value_or(false)) return top;
  if (top > 0) body["top_logprobs"].Reject("needs 'logprobs' to be true");
  return std::nullopt;
}

}  // namespace

Status ServeChatCompletion(const ServedModel& model, const Call& call, const Field& body) {
  RejectAnthropicParameters(body);
  if (const ChatDialect& dialect = model.prompts.chat().dialect();
      dialect.reasons || dialect.takes_effort) {
    RejectReasoningSwitches(body);
  }
  GenerationRequest request = ReadGenerationRequest(
      body, /*default_max_tokens=*/INT32_MAX, model.engine.options().max_num_seqs, model.defaults);
  request.reply.sampling.top_logprobs = ReadTopLogprobs(body);
  ReadLogitBias(body["logit_bias"], model.vocabulary.size(), request);
  const PromptBuilder prompts = PromptsFor(model, call, body);
  const bool add_special = ReadAddSpecialToChat(body);
  const Json variables = ReadChatVariables(body, prompts);
  const ReplyDemand demand = ReadOpenAiDemand(body);
  return body.status()
      .and_then([&] { return AddChat(variables, add_special, demand, prompts, request); })
      .map([&] { Answer(model, std::move(request), OpenAiFormat(kChatShape), call); });
}

}  // namespace kvkeep
