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
    kArguments,  // More of the last call's, exactly as the model wrote them.
  };

  Kind kind = Kind::kText;
  std::string text;  // Valid UTF-8.

  bool operator==(const ReplySpan&) const = default;
};

// Lengthens the last span, if it is of the same kind.
inline void AppendSpan(std::vector<ReplySpan>& spans, ReplySpan::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (spans.empty() || spans.back().kind != kind || kind == ReplySpan::Kind::kCall) {
    spans.push_back({kind});
  }
  spans.back().text += text;
}

}  // namespace kvkeep
