// Reads OpenAI's `messages` and `tools` as a template's variables, and renders them to tokens.
#pragma once

#include <vector>

#include "kvkeep/result.h"
#include "lib/json/field.h"
#include "server/chat/prompt_builder.h"

namespace kvkeep {

// Errors are left in the body's status.
Json ReadChatVariables(const Field& body, const PromptBuilder& prompts);

// A template writes BOS itself, where the model wants one.
inline bool ReadAddSpecialToChat(const Field& body) {
  return body["add_special_tokens"].Bool().value_or(false);
}

// Renders nothing if the body's status has, or comes to have, an error.
Result<std::vector<Token>> ReadChatPrompt(const Field& body, const PromptBuilder& prompts);

}  // namespace kvkeep
