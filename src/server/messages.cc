// POST /v1/messages and /v1/messages/count_tokens, as Anthropic has them.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/answer.h"
#include "server/anthropic_reply.h"
#include "server/anthropic_request.h"
#include "server/chat_request.h"
#include "server/endpoints.h"
#include "server/openai_reply.h"
#include "server/openai_request.h"
#include "server/word_memos.h"

namespace kvkeep {
namespace {

// Only the template knows where a message ends, so this finds how far the prompt agrees with that
// of a chat which goes on differently from there.
CacheRetention RetentionFor(const CacheMarks& marks, Json variables, std::span<const Token> prompt,
                            const PromptBuilder& prompts) {
  CacheRetention retention{.time = marks.time};
  auto& messages = variables["messages"].get_ref<Json::array_t&>();
  if (marks.messages == messages.size()) return retention;
  messages.resize(marks.messages);
  messages.push_back({{"role", "user"}, {"content", ""}});
  if (const auto other = prompts.FromChat(variables, /*add_special=*/false)) {
    retention.tokens = std::ranges::mismatch(prompt, *other).in1 - prompt.begin();
  }
  return retention;
}

}  // namespace

Status ServeMessages(const ServedModel& model, const Call& call, const Field& body) {
  body["max_tokens"].Required();
  for (const char* key : {"n", "use_beam_search", "stop", "response_format"}) {
    if (body[key].present()) body[key].Reject("is not part of this API", ErrorCode::kUnsupported);
  }
  GenerationRequest request = ReadGenerationRequest(body, INT32_MAX, /*max_beams=*/1);
  request.reply.stop_strings = ReadStopStrings(body["stop_sequences"]);
  ReadLogitBias(body["logit_bias"], model.vocabulary.size(), request);
  const PromptBuilder prompts = PromptsFor(model, call.tenant.name, body);
  CacheMarks marks;
  Json variables = ReadAnthropicVariables(body, prompts, marks);
  const ReplyDemand demand = ReadAnthropicDemand(body);
  if (body.status() && variables["messages"].back()["role"] == "assistant") {
    body["messages"].Reject("must not end with the assistant's turn: a reply cannot be prefilled",
                            ErrorCode::kUnsupported);
  }
  if (!body.status()) return body.status();
  return AddChat(variables, /*add_special=*/false, demand, prompts, request).map([&] {
    if (marks.time.count() > 0) {
      request.retention = RetentionFor(marks, std::move(variables), request.prompts[0], prompts);
    }
    Answer(model, std::move(request), MakeAnthropicFormat, call);
  });
}

Status ServeCountTokens(const ServedModel& model, const Call& call, const Field& body) {
  const PromptBuilder prompts = PromptsFor(model, call.tenant.name, body);
  CacheMarks marks;
  const Json variables = ReadAnthropicVariables(body, prompts, marks);
  return body.status()
      .and_then([&] { return prompts.FromChat(variables, /*add_special=*/false); })
      .map([&](const std::vector<Token>& tokens) {
        call.responder.Send(JsonResponse({{"input_tokens", tokens.size()}}));
      });
}

}  // namespace kvkeep
