// The marks with which models set their reasoning and their calls apart from their text.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/token.h"

namespace kvkeep {

enum class ToolFormat {
  kNone,
  kHermes,  // Also Qwen's: {"name": ..., "arguments": ...} between marks, anywhere in the reply.
  kLlama3,  // The reply is {"name": ..., "parameters": ...}, perhaps after a tag.
};

inline constexpr std::string_view kReasoningOpen = "<think>";
inline constexpr std::string_view kReasoningClose = "</think>";
inline constexpr std::string_view kCallOpen = "<tool_call>";
inline constexpr std::string_view kCallClose = "</tool_call>";
inline constexpr std::string_view kPythonTag = "<|python_tag|>";

// A reply is cut short beyond this, so that it still fits in a request when it is sent back.
inline constexpr int32_t kMaxReplyJsonDepth = 48;

// What one reply may hold. By default, only text.
struct ReplySyntax {
  enum class Reasoning { kNone, kMayOpen, kOpenedByPrompt };

  Reasoning reasoning = Reasoning::kNone;
  ToolFormat tool_format = ToolFormat::kNone;
  std::set<std::string> tool_names;
  bool single_call = false;
  bool text_is_json = false;
  // Reasoning that has gone on for so many tokens is ended with these, if there are any.
  int32_t reasoning_budget = 0;
  std::vector<Token> reasoning_end;

  // A mark can be a control token, which would otherwise be hidden.
  bool IsMark(std::string_view piece) const {
    if (piece == kReasoningOpen || piece == kReasoningClose) return reasoning != Reasoning::kNone;
    if (piece == kCallOpen || piece == kCallClose) return tool_format == ToolFormat::kHermes;
    return piece == kPythonTag && tool_format == ToolFormat::kLlama3;
  }
};

}  // namespace kvkeep
