// OpenAI's Responses API. A request has one prompt and one choice.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "server/api/prompt_map.h"
#include "server/api/shared_fields.h"

namespace kvkeep {
struct StoredResponse;
}

namespace kvkeep::responses {

// Those that the routes of another API refuse.
extern const std::vector<UnsupportedField> kOwnFields;

// Finds one of the caller's stored responses, or null. An empty function is a caller with none.
using FindStored = std::function<std::shared_ptr<const StoredResponse>(std::string_view id)>;

// It borrows both. Its first use may wait for the remote tier, to hear of an erasure.
FindStored StoredFor(const ServedModel& model, const Call& call);

// POST /v1/responses
Status ServeCreate(const ServedModel& model, const Call& call, const Field& body);
// POST /v1/responses/render
Status ServeRender(const ServedModel& model, const Call& call, const Field& body);
// POST /v1/responses/input_tokens
Status ServeCountTokens(const ServedModel& model, const Call& call, const Field& body);
// GET and DELETE /v1/responses/{id}, and GET /v1/responses/{id}/input_items. They borrow `model`.
std::vector<Route> StoredRoutes(const ServedModel& model);

// Whether a body that came with no route is this API's.
bool Recognises(const Field& body);
// Of such a body, only what makes its prompt. Fails if the body's status has an error.
Status ParseInput(const Field& body, const FindStored& find, ApiRequest& request);
// Tells the map which of its texts to look for.
void MapTexts(const Field& body, PromptMap& map);

}  // namespace kvkeep::responses
