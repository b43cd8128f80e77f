// Reads OpenAI's `tool_choice`, `parallel_tool_calls` and `response_format`.
#pragma once

#include "lib/json/field.h"
#include "server/chat/reply_grammar.h"

namespace kvkeep {

// It borrows the document. Errors are left in the body's status.
ReplyDemand ReadOpenAiDemand(const Field& body);

}  // namespace kvkeep
