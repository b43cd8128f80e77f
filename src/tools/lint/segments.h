// A request's text in lines and sentences, in the order in which templates usually write it:
// instructions, tools, and then the conversation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "lib/json/json.h"

namespace kvkeep::lint {

// A string of the request, or a part of it that is no text, such as a tool's schema.
struct Source {
  enum class Role { kInstruction, kTool, kAssistant, kOther };

  std::string* text = nullptr;  // Borrowed from the body. Null if it is no text.
  std::string field;
  uint64_t name = 0;  // The same for the same field of other requests.
  Role role = Role::kOther;
  size_t message = 0;  // If it is in one.
};

struct Segment {
  size_t source = 0;
  // In the source's text, with the white space that follows.
  size_t begin = 0;
  size_t end = 0;
  uint64_t hash = 0;  // Of the scope, and of the text without that space.
};

struct Segmented {
  std::vector<Source> sources;
  std::vector<Segment> segments;
};

Segmented SplitIntoSegments(Json& body, uint64_t scope);

}  // namespace kvkeep::lint
