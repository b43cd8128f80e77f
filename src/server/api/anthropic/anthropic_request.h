// Reads the body of Anthropic's Messages API. Errors are left in the body's status.
#pragma once

#include <chrono>
#include <cstddef>
#include <string>

#include "lib/json/field.h"
#include "server/chat/prompt_builder.h"
#include "server/chat/reply_grammar.h"

namespace kvkeep {

// What the `cache_control` marks ask for, taken together.
struct CacheMarks {
  std::chrono::minutes time{0};  // The longest. 0 if there are none.
  size_t messages = 0;           // How many of the template's they cover.
};

// The same variables as OpenAI's form of the chat gives, so the two APIs share a cache.
Json ReadAnthropicVariables(const Field& body, const PromptBuilder& prompts, CacheMarks& marks);

// Removes a last turn that is the assistant's, and returns its text, from which the reply goes on.
std::string TakePrefill(const Field& body, Json& variables);

// It borrows the document.
ReplyDemand ReadAnthropicDemand(const Field& body);

}  // namespace kvkeep
