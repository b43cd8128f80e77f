// POST /tokenize, as in vLLM.
#include <nlohmann/json.hpp>

#include "server/api/endpoints.h"
#include "server/api/generation_fields.h"
#include "server/api/openai/openai_chat.h"
#include "server/api/request_prompts.h"
#include "server/api/unsupported_parameters.h"
#include "server/http/responses.h"

namespace kvkeep {
namespace {

Result<std::vector<Token>> ReadTextPrompt(const Field& body, const PromptBuilder& prompts) {
  RejectChatParameters(body);
  const auto text = body["prompt"].Required().String();
  const bool add_special = body["add_special_tokens"].Bool().value_or(true);
  if (!body.status()) return Fail(body.status().error());
  return prompts.FromText(*text, add_special).map_error([](const Error& error) {
    return BlameField(error, "prompt");
  });
}

}  // namespace

Status ServeTokenize(const ServedModel& model, const Call& call, const Field& body) {
  RejectUnsupportedParameters(body);
  const bool wants_texts = body["return_token_strs"].Bool().value_or(false);
  const bool chat = body["messages"].present();
  if (chat && body["prompt"].present()) body["prompt"].Reject("cannot be sent with 'messages'");
  const auto tokens = (chat ? ReadChatPrompt : ReadTextPrompt)(body, PromptsFor(model, call, body));
  if (!tokens) return Fail(tokens.error());

  Json reply = {{"count", tokens->size()},
                {"max_model_len", model.engine.max_model_len()},
                {"tokens", *tokens},
                {"token_strs", wants_texts ? Json::array() : Json()}};
  if (wants_texts) {
    for (const Token token : *tokens) reply["token_strs"].push_back(model.vocabulary.Piece(token));
  }
  call.responder.Send(JsonResponse(reply));
  return {};
}

}  // namespace kvkeep
