// The fields of bounded context, which are the same in every API.
#pragma once

#include <optional>
#include <span>

#include "kvkeep/context_bound.h"
#include "lib/json/field.h"
#include "server/chat/reply_builder.h"

namespace kvkeep {

// Nothing if the request leaves it to the server. Errors are left in the body's status.
std::optional<ContextBound> ReadContextBound(const Field& body);

// Adds the sum over finished choices, unless they ran under no bound.
void AddDroppedTokens(std::span<const ReplyPart> choices, Json& usage);

}  // namespace kvkeep
