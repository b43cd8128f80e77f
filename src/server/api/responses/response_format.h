// Words a reply as a response, whole or as events, and stores it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/api/responses/tools.h"
#include "server/generation/reply.h"
#include "server/generation/response_store.h"

namespace kvkeep::responses {

// What a response takes from its request's body.
struct ResponsePlan {
  std::string id;
  // A JSON object: the members that are known at the start. They include the instructions and the
  // tools, so they are made into text once, and not on the engine's thread.
  std::string head;
  ClientTools tools;
  std::optional<ResponseStore::Origin> origin;  // Nothing if it is not to be stored.
  std::string previous_id;
  std::string input;  // A JSON array of its own items, if it is to be stored.
};

std::unique_ptr<ReplyFormat> ResponseFormat(const ServedModel& model,
                                            const TokenizedRequest& request,
                                            std::shared_ptr<const ResponsePlan> plan);

// The whole stream of a response whose prompt does not fit the context.
std::string OverflowEvents(const ResponsePlan& plan, const Error& error);

// The response as its client got it.
std::string ResponseText(const StoredResponse& stored);

}  // namespace kvkeep::responses
