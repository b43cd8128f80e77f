// The way down that every API shares, once it has parsed a body.
#pragma once

#include "server/generation/reply.h"

namespace kvkeep {

// Makes the prompt and submits it, on a worker. It fails, with nothing sent, if the request cannot
// be submitted. The client hears of anything later in the API's format.
Status Generate(const ServedModel& model, const Call& call, const PromptBuilder& prompts,
                ApiRequest request, const MakeReplyFormat& make_format);

}  // namespace kvkeep
