// A conversation in this API is a list of items: messages, reasoning, calls and their outputs.
// Clients may spell one in several ways. Here each has a single form, which is also the one that is
// stored, listed and generated: it has a `type`, and its content is text, in one part.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "server/api/responses/responses.h"

namespace kvkeep::responses {

inline constexpr size_t kMaxItems = 16384;

Json TextPart(std::string_view type, std::string text);
Json MessageItem(std::string_view role, std::string text);
Json ReasoningItem(std::string text);

// The id of an item holds its response's, so that a reference to it needs no index.
std::string ItemId(std::string_view prefix, std::string_view response_id, size_t index);

// The items of `input`. Errors are left in its status.
std::vector<Json> ReadItems(const Field& input, const FindStored& find);

// All the items of the conversation up to and with a stored response. Fails with kInvalidArgument
// if that or one before it is not stored.
Result<std::vector<Json>> ReadHistory(std::string id, const FindStored& find);

// The reasoning, the text and the calls of one reply become one message, as in the other APIs.
void AddMessages(const std::vector<Json>& items, std::vector<ChatMessage>& messages);

}  // namespace kvkeep::responses
