// Reads a body that may be a completion, or a chat of OpenAI's or Anthropic's, for those who want
// its prompts and no reply.
#pragma once

#include "chat/prompt_builder.h"
#include "json/field.h"
#include "server/generation_request.h"

namespace kvkeep {

// The prompts are the ones that the body's own route would compute.
Result<GenerationRequest> ReadAnyRequest(const Field& body, const PromptBuilder& prompts);

// The same, but it refuses a batch.
Result<GenerationRequest> ReadOnePrompt(const Field& body, const PromptBuilder& prompts);

}  // namespace kvkeep
