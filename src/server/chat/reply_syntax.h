// What a reply may hold besides text, and the spans that it is parsed into.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/token.h"

namespace kvkeep {

class ReasoningFormat;
class ToolFormat;

const ReasoningFormat& ThinkTags();

// A reply is cut short beyond this, so that it still fits in a request when it is sent back.
inline constexpr int32_t kMaxReplyJsonDepth = 48;

// A set of JSON's types.
using JsonTypes = uint8_t;
inline constexpr JsonTypes kStringType = 1, kNumberType = 2, kBooleanType = 4, kNullType = 8,
                           kArrayType = 16, kObjectType = 32, kEveryType = 63;

// What an argument may be, in a format that writes a string with no quotes. Without kStringType,
// its value is written as JSON.
struct ArgumentType {
  std::string tool;
  std::string name;
  JsonTypes types = kEveryType;
};

// What one reply may hold. By default, only text.
struct ReplySyntax {
  enum class Reasoning { kNone, kMayOpen, kOpenedByPrompt };

  Reasoning reasoning = Reasoning::kNone;
  const ToolFormat* tool_format = nullptr;  // Null if it can have no calls.
  std::set<std::string> tool_names;
  bool single_call = false;
  bool text_is_json = false;
  // Reasoning that has gone on for so many tokens is ended with these, if there are any.
  int32_t reasoning_budget = 0;
  std::vector<Token> reasoning_end;
  const ReasoningFormat* reasoning_format = &ThinkTags();  // Never null.
  std::vector<ArgumentType> argument_types;                // Sorted by tool, and then by name.

  // A mark can be a control token, which would otherwise be hidden.
  bool IsMark(std::string_view piece) const;
  JsonTypes TypesOf(std::string_view tool, std::string_view argument) const;
};

struct ReplySpan {
  enum class Kind {
    kText,
    kReasoning,
    kCall,       // Begins a call. The text is the tool's name.
    kArguments,  // More of the last call's. When they are whole, they are a JSON object.
    // The last call's arguments will never be whole, and what the model wrote for it follows as
    // text.
    kRetraction,
  };

  Kind kind = Kind::kText;
  std::string text;  // Valid UTF-8.

  bool operator==(const ReplySpan&) const = default;
};

// Lengthens the last span, if it is of the same kind. A retraction takes its call out if that is
// here, so only a stream that has sent the call already sees one.
inline void AppendSpan(std::vector<ReplySpan>& spans, ReplySpan::Kind kind, std::string_view text) {
  if (kind == ReplySpan::Kind::kRetraction) {
    if (!spans.empty() && spans.back().kind == ReplySpan::Kind::kArguments) spans.pop_back();
    if (spans.empty()) return spans.push_back({kind});
    return spans.pop_back();
  }
  if (text.empty()) return;
  if (spans.empty() || spans.back().kind != kind || kind == ReplySpan::Kind::kCall) {
    spans.push_back({kind});
  }
  spans.back().text += text;
}

}  // namespace kvkeep
