// The stretches that a reply is made of.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvkeep {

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
