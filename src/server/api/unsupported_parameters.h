// The parameters of other servers that kvkeep does not honour. Ignoring one would give the client
// a different answer from the one that it asked for, with no sign of that.
#pragma once

#include "lib/json/field.h"

namespace kvkeep {

// Rejects a parameter that kvkeep does not honour and whose value would change the answer.
void RejectUnsupportedParameters(const Field& body);

// The same, for those that only a chat takes.
void RejectChatParameters(const Field& body);

// Those that only one of the APIs has, for a route of the other.
void RejectAnthropicParameters(const Field& body);
void RejectOpenAiParameters(const Field& body);

// Other servers' words for `reasoning_effort`. They change nothing unless the model reasons.
void RejectReasoningSwitches(const Field& body);

}  // namespace kvkeep
