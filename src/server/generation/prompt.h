// From a parsed request to its tokens, for every route and tool. These block while the template's
// process renders, so they are for a worker's thread.
#pragma once

#include <vector>

#include "kvkeep/result.h"
#include "server/chat/prompt_builder.h"
#include "server/generation/request.h"

namespace kvkeep {

// Also settles how the reply is parsed and what grammar holds it, since both depend on how the
// prompt ends. Fails if a prompt is empty or leaves no room for a reply, or if the model cannot
// take the request's bound.
Result<TokenizedRequest> MakePrompt(ApiRequest request, const PromptBuilder& prompts);

// The tokens of a request's one prompt, for those who count them: it may be empty or too long.
Result<std::vector<Token>> TokenizePrompt(ApiRequest request, const PromptBuilder& prompts);

}  // namespace kvkeep
