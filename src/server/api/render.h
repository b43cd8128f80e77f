// vLLM's `/render` routes, by which a router learns a request's tokens before it picks a replica.
#pragma once

#include <string_view>

#include "kvkeep/result.h"
#include "server/chat/prompt_builder.h"
#include "server/generation/request.h"
#include "server/generation/served_model.h"
#include "server/http/tenants.h"

namespace kvkeep {

// Takes Generate's steps as far as the engine, so it refuses what that would, and answers with
// what that would submit: an object for a chat, and a list of them for prompts.
Status Render(const ServedModel& model, const Call& call, const PromptBuilder& prompts,
              ApiRequest request, std::string_view id_prefix);

}  // namespace kvkeep
