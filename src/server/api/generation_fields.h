// Reads what all requests for generation have in common, Anthropic's too. Errors are left in the
// body's status.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "lib/json/field.h"
#include "server/chat/prompt_builder.h"
#include "server/generation/generation_request.h"
#include "server/llama/generation_defaults.h"

namespace kvkeep {

inline constexpr int64_t kMaxTopLogprobs = 20;

// Everything but the prompts and log-probabilities, which each API words in its own way.
// `max_tokens` may be 0 only if its default is. `defaults` are the model's.
GenerationRequest ReadGenerationRequest(const Field& body, int32_t default_max_tokens,
                                        int32_t max_beams, const GenerationDefaults& defaults = {});

StopStrings ReadStopStrings(const Field& stop);
void ReadLogitBias(const Field& field, int32_t vocabulary_size, GenerationRequest& request);

// Names `field` in an error that was found after the request was read.
Error BlameField(Error error, std::string_view field);

// Appends `prompt` to the request, if there is one and a reply can follow it.
Status AddPrompt(Result<std::vector<Token>> prompt, std::string_view field,
                 const PromptBuilder& prompts, GenerationRequest& request);

}  // namespace kvkeep
