// Where later prompts are likely to part from a chat's, for a model with recurrent layers. Such a
// model takes a checkpoint at each, so the places must be few and exact. Only the template knows
// where it puts tools and what it rewrites, so they are found by rendering chats that differ.
// These calls block while it renders.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "lib/json/json.h"
#include "server/chat/prompt_builder.h"
#include "server/generation/request.h"

namespace kvkeep {

// A point that is nearer than this to the one before is not worth a checkpoint of its own.
inline constexpr int32_t kMinPointSpacingTokens = 16;

// A chat's prompt, beside what it was made of. It borrows all.
struct ChatPrompt {
  const PromptBuilder& builder;
  const Json& variables;  // The template's.
  bool add_special = false;
  std::span<const Token> tokens;

  // How many of its tokens are also those of a chat that has its first `num_messages` messages and
  // then `more`. Nothing if the template refuses that chat.
  std::optional<int32_t> SharedWith(size_t num_messages, const std::vector<Json>& more) const;
};

// In order: the end of the system prompt and tools; the last few `breakpoints`; and what the next
// turn keeps, unless that is all. A prompt that is only `warmed` has no next turn, but its last
// text may go on.
std::vector<int32_t> FindChatResumePoints(const ChatPrompt& prompt,
                                          std::span<const TextPosition> breakpoints, bool warmed);

}  // namespace kvkeep
