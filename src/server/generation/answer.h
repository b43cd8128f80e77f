// Answers a request for generation: from the response cache if it can, and otherwise from the
// engine.
#pragma once

#include "server/generation/generation_request.h"
#include "server/generation/reply_format.h"
#include "server/generation/served_model.h"
#include "server/http/access.h"

namespace kvkeep {

// Returns once the answer is arranged. The request has been checked.
void Answer(const ServedModel& model, GenerationRequest request, const MakeReplyFormat& make_format,
            const Call& call);

}  // namespace kvkeep
