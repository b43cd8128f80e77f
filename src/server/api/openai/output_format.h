// Reads what a reply's text must be: OpenAI's `response_format`, or vLLM's `structured_outputs`.
#pragma once

#include "lib/json/field.h"
#include "server/chat/reply_grammar.h"

namespace kvkeep::openai {

// A demand that has no tools yet. It borrows the body, in whose status errors are left.
ReplyDemand ReadOutputFormat(const Field& body);

}  // namespace kvkeep::openai
