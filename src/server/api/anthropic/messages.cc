// POST /v1/messages and /v1/messages/count_tokens, as Anthropic has them.
#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "server/api/anthropic/anthropic_reply.h"
#include "server/api/anthropic/anthropic_request.h"
#include "server/api/cache/cache_warm.h"
#include "server/api/chat_request.h"
#include "server/api/endpoints.h"
#include "server/api/generation_fields.h"
#include "server/api/request_prompts.h"
#include "server/generation/answer.h"
#include "server/http/responses.h"
#include "server/monitor/request_record.h"

namespace kvkeep {
namespace {

// Only the template knows where a message ends, so this finds how far the prompt agrees with that
// of a chat which goes on differently from there.
CacheRetention RetentionFor(const CacheMarks& marks, Json variables, std::span<const Token> prompt,
                            const PromptBuilder& prompts) {
  CacheRetention retention{.time = marks.time};
  auto& messages = variables["messages"].get_ref<Json::array_t&>();
  if (marks.messages >= messages.size()) return retention;
  messages.resize(marks.messages);
  messages.push_back({{"role", "user"}, {"content", ""}});
  if (const auto other = prompts.FromChat(variables, /*add_special=*/false)) {
    retention.tokens = std::ranges::mismatch(prompt, *other).in1 - prompt.begin();
  }
  return retention;
}

// The reply has no content, and has reached its limit.
Status WarmOnly(const ServedModel& model, const Call& call, GenerationRequest request) {
  const std::shared_ptr<const ReplyFormat> format = MakeAnthropicFormat(model, request);
  return Warm(model, call, std::move(request), [format](const Outcome& outcome) {
    if (!IsComplete(outcome.reason)) return format->Failure(FailureResponse(outcome));
    const ReplyPart reply{.outcome = Outcome{.reason = FinishReason::kLength,
                                             .cached_tokens = outcome.cached_tokens}};
    return format->Whole({&reply, 1});
  });
}

}  // namespace

Status ServeMessages(const ServedModel& model, const Call& call, const Field& body) {
  const bool warms = body["max_tokens"].Required().Equals("0");
  for (const char* key : {"n", "use_beam_search", "stop", "response_format"}) {
    if (body[key].present()) body[key].Reject("is not part of this API", ErrorCode::kUnsupported);
  }
  GenerationRequest request =
      ReadGenerationRequest(body, warms ? 0 : INT32_MAX, /*max_beams=*/1, model.defaults);
  if (warms && request.stream) body["stream"].Reject("needs 'max_tokens' above 0");
  request.reply.stop_strings = ReadStopStrings(body["stop_sequences"]);
  ReadLogitBias(body["logit_bias"], model.vocabulary.size(), request);
  const PromptBuilder prompts = PromptsFor(model, call, body);
  CacheMarks marks;
  Json variables = ReadAnthropicVariables(body, prompts, marks);
  const ReplyDemand demand = ReadAnthropicDemand(body);
  const std::string prefill = TakePrefill(body, variables);
  if (!body.status()) return body.status();
  return AddChat(variables, /*add_special=*/false, demand, prompts, request, prefill)
      .and_then([&]() -> Status {
        if (marks.time.count() > 0) {
          request.retention =
              RetentionFor(marks, std::move(variables), request.prompts[0], prompts);
        }
        if (warms) return WarmOnly(model, call, std::move(request));
        Answer(model, std::move(request), MakeAnthropicFormat, call);
        return {};
      });
}

Status ServeCountTokens(const ServedModel& model, const Call& call, const Field& body) {
  const PromptBuilder prompts = PromptsFor(model, call, body);
  CacheMarks marks;
  Json variables = ReadAnthropicVariables(body, prompts, marks);
  const std::string prefill = TakePrefill(body, variables);
  return body.status()
      .and_then([&] { return prompts.RenderChat(variables, prefill); })
      .and_then([&](const RenderedChat& chat) {
        return prompts.FromRendered(chat, /*add_special=*/false);
      })
      .map([&](const std::vector<Token>& tokens) {
        call.responder.Send(JsonResponse({{"input_tokens", tokens.size()}}));
      });
}

}  // namespace kvkeep
