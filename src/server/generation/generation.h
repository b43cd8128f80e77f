// Answers a request for generation: from the response cache if it can, and otherwise from the
// engine.
#pragma once

#include "server/generation/reply.h"
#include "server/generation/served_model.h"
#include "server/generation/submission.h"
#include "server/http/tenants.h"

namespace kvkeep {

// Returns once the answer is arranged. The client hears of any failure from then on.
void Answer(const ServedModel& model, const Call& call, Submission submission,
            const MakeReplyFormat& make_format);

}  // namespace kvkeep
