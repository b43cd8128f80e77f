// OpenAI's API, with the extensions that vLLM's clients expect of it.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "server/api/prompt_map.h"
#include "server/api/shared_fields.h"
#include "server/generation/reply.h"

namespace kvkeep::openai {

// Those that the routes of another API refuse.
extern const std::vector<UnsupportedField> kOwnFields;

// POST /v1/chat/completions
Result<ApiRequest> ParseChat(const Field& body, const ServedModel& model,
                             const PromptBuilder& prompts);
std::unique_ptr<ReplyFormat> ChatFormat(const ServedModel& model, const TokenizedRequest& request);

// POST /v1/completions
Result<ApiRequest> ParseCompletion(const Field& body, const ServedModel& model,
                                   const PromptBuilder& prompts);
std::unique_ptr<ReplyFormat> CompletionFormat(const ServedModel& model,
                                              const TokenizedRequest& request);

// Of a chat or a completion, only what makes its prompt. Fails if the body's status has an error.
Status ParseInput(const Field& body, const PromptBuilder& prompts, ApiRequest& request);
// Tells the map which of such a body's texts to look for.
void MapTexts(const Field& body, PromptMap& map);

// POST /tokenize, POST /detokenize and GET /tokenizer_info
Status ServeTokenize(const ServedModel& model, const Call& call, const Field& body);
Status ServeDetokenize(const ServedModel& model, const Call& call, const Field& body);
Route TokenizerInfoRoute(const ServedModel& model);

// GET /v1/models and GET /v1/models/{id}. They borrow `model`, and never wait for a worker.
std::vector<Route> ModelRoutes(const ServedModel& model);

// For a request that names another model than the one that is served.
HttpResponse ModelNotFoundResponse(const ServedModel& model, std::string_view name);

}  // namespace kvkeep::openai
