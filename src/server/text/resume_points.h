// Where later prompts are likely to part from a chat's.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kvkeep/token.h"
#include "server/llama/vocabulary.h"

namespace kvkeep {

// The end of `system_text`, which some templates make the start of the first user's turn; and the
// ends of the first turn and of the last few. Those that the prompt does not show are left out.
std::vector<int32_t> FindResumePoints(const Vocabulary& vocabulary, std::span<const Token> prompt,
                                      std::string_view system_text);

}  // namespace kvkeep
