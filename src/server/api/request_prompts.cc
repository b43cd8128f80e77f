#include "server/api/request_prompts.h"

#include <chrono>
#include <nlohmann/json.hpp>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include "server/api/anthropic/anthropic_request.h"
#include "server/api/bound_fields.h"
#include "server/api/chat_request.h"
#include "server/api/gated_fields.h"
#include "server/api/generation_fields.h"
#include "server/api/openai/openai_chat.h"
#include "server/api/openai/text_prompts.h"
#include "server/text/word_memos.h"

namespace kvkeep {
namespace {

// OpenAI's clients put `cache_control` in parts too, so it tells only in a chat with nothing else.
bool HasAnthropicsShape(const Field& body) {
  for (const char* key : {"system", "thinking", "stop_sequences", "output_config"}) {
    if (body[key].present()) return true;
  }
  const Field tools = body["tools"];
  if (tools.ArraySize() > 0) return tools[size_t{0}]["input_schema"].present();
  bool marked = body["cache_control"].present();
  for (const Field& message : ListMessages(body)) {
    const std::optional<std::string> role = message["role"].String();
    if ((role != "user" && role != "assistant") || message["tool_calls"].present()) return false;
    const Field content = message["content"];
    for (size_t i = 0; content.is_array() && i < content.ArraySize(); ++i) {
      const std::string type = content[i]["type"].String().value_or("");
      if (type.starts_with("tool_") || type.ends_with("thinking")) return true;
      marked = marked || content[i]["cache_control"].present();
    }
  }
  return marked;
}

Status AddEitherChat(const Field& body, const PromptBuilder& prompts, GenerationRequest& request) {
  const bool anthropic = HasAnthropicsShape(body);
  const bool add_special = !anthropic && ReadAddSpecialToChat(body);
  CacheMarks marks;
  Json variables =
      anthropic ? ReadAnthropicVariables(body, prompts, marks) : ReadChatVariables(body, prompts);
  const std::string prefill = anthropic ? TakePrefill(body, variables) : "";
  if (marks.time > request.retention.time) request.retention.time = marks.time;
  return body.status().and_then(
      [&] { return AddChat(variables, add_special, ReplyDemand(), prompts, request, prefill); });
}

}  // namespace

PromptBuilder PromptsFor(const ServedModel& model, const std::string& tenant, const Field& body) {
  PromptBuilder prompts = model.prompts;
  if (const auto bound = ReadContextBound(body)) {
    prompts.set_max_model_len(model.engine.max_model_len(*bound));
  }
  if (model.word_memos == nullptr) return prompts;
  return prompts.WithMemo(
      model.word_memos->Get({tenant, ReadCacheSalt(body), model.engine.ErasureEpoch(tenant)},
                            std::chrono::steady_clock::now()));
}

PromptBuilder PromptsFor(const ServedModel& model, const Call& call, const Field& body) {
  PromptBuilder prompts = PromptsFor(model, call.tenant.name, body);
  std::stop_source abandoned;
  prompts.set_stop(abandoned.get_token());
  call.responder.OnAbandoned([abandoned]() mutable { abandoned.request_stop(); });
  return prompts;
}

Result<GenerationRequest> ReadAnyRequest(const Field& body, const PromptBuilder& prompts) {
  const bool chat = body["messages"].present();
  if (chat == body["prompt"].present()) body.Reject("must have either 'messages' or 'prompt'");
  GenerationRequest request =
      ReadGenerationRequest(body, /*default_max_tokens=*/0, /*max_beams=*/INT32_MAX);
  const Status added = (chat ? AddEitherChat : AddTextPrompts)(body, prompts, request);
  return added.map([&] { return std::move(request); });
}

Result<GenerationRequest> ReadOnePrompt(const Field& body, const PromptBuilder& prompts) {
  Result<GenerationRequest> request = ReadAnyRequest(body, prompts);
  if (!request || request->prompts.size() == 1) return request;
  return Fail(ErrorCode::kInvalidArgument, "'prompt' must be one prompt here, not a batch.",
              "prompt");
}

}  // namespace kvkeep
