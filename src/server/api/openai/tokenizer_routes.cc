// vLLM's routes to the model's tokenizer.
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "server/api/openai/openai.h"
#include "server/generation/prompt.h"
#include "server/text/detokenize.h"

namespace kvkeep::openai {

Status ServeTokenize(const ServedModel& model, const Call& call, const Field& body) {
  RejectFields(body, kUnsupportedFields);
  const bool wants_texts = body["return_token_strs"].Bool().value_or(false);
  if (!body["messages"].present()) {
    body["prompt"].Required().String();  // One text, and not a batch or ids.
  } else if (body["prompt"].present()) {
    body["prompt"].Reject("cannot be sent with 'messages'");
  }
  const PromptBuilder prompts = PromptsFor(model, call, body);
  ApiRequest request;
  const auto tokens = ParseInput(body, prompts, request).and_then([&] {
    return TokenizePrompt(std::move(request), prompts);
  });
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

Status ServeDetokenize(const ServedModel& model, const Call& call, const Field& body) {
  const std::vector<Token> tokens = ReadTokens(body["tokens"].Required(), model.vocabulary);
  if (!body.status()) return body.status();
  const Result<std::string> text = Detokenize(model.vocabulary, tokens);
  if (!text) return Fail(text.error().code, text.error().message, "tokens");
  call.responder.Send(JsonResponse({{"prompt", *text}}));
  return {};
}

Route TokenizerInfoRoute(const ServedModel& model) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const Json info = {{"tokenizer_class", "GGUF"},
                     {"bos_token", or_null(model.vocabulary.bos_text())},
                     {"eos_token", or_null(model.vocabulary.eos_text())}};
  return GuardedRoute("GET", "/tokenizer_info", Route::Thread::kIo, model.tenants, Access::kTenant,
                      [response = JsonResponse(info)](const Call& call) {
                        call.responder.Send(response);
                        return Status();
                      });
}

}  // namespace kvkeep::openai
