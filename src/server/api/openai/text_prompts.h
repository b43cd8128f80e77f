// Reads the `prompt` of OpenAI's completions.
#pragma once

#include "lib/json/field.h"
#include "server/chat/prompt_builder.h"
#include "server/generation/generation_request.h"

namespace kvkeep {

// Appends each of the body's prompts to the request. Fails if the body's status has an error.
Status AddTextPrompts(const Field& body, const PromptBuilder& prompts, GenerationRequest& request);

}  // namespace kvkeep
