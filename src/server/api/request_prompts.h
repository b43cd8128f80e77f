// From a request's body to its prompts, whichever API it is of.
#pragma once

#include <string>

#include "lib/json/field.h"
#include "server/chat/prompt_builder.h"
#include "server/generation/generation_request.h"
#include "server/generation/served_model.h"
#include "server/http/access.h"

namespace kvkeep {

// The model's prompt builder, with the memo of the tenant and of the body's `cache_salt`, and
// the context that the body's bound allows.
PromptBuilder PromptsFor(const ServedModel& model, const std::string& tenant, const Field& body);
// The same for a call, whose work then stops if its client goes.
PromptBuilder PromptsFor(const ServedModel& model, const Call& call, const Field& body);

// For those who want the prompts and no reply. The body may be a completion, or a chat of OpenAI's
// or Anthropic's, and the prompts are the ones that its own route would compute.
Result<GenerationRequest> ReadAnyRequest(const Field& body, const PromptBuilder& prompts);

// The same, but it refuses a batch.
Result<GenerationRequest> ReadOnePrompt(const Field& body, const PromptBuilder& prompts);

}  // namespace kvkeep
