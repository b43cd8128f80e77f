// The replies and errors of Anthropic's Messages API.
#pragma once

#include <memory>

#include "server/generation/reply_format.h"

namespace kvkeep {

// Rewords an ErrorResponse, and keeps its status and headers.
HttpResponse AnthropicError(HttpResponse error);

// The request has one prompt and one choice.
std::unique_ptr<ReplyFormat> MakeAnthropicFormat(const ServedModel& model,
                                                 const GenerationRequest& request);

}  // namespace kvkeep
