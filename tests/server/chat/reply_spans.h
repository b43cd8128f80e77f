// What the parser makes of a reply, as text that a test can compare.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>
#include <vector>

#include "server/chat/reply_parser.h"

namespace kvkeep {

// Each span as its kind's letter, and its text in brackets.
inline std::string ParseInPieces(const ReplySyntax& syntax, std::string_view text, size_t first,
                                 size_t later) {
  ReplyParser parser(syntax);
  std::vector<ReplySpan> spans;
  const auto take = [&](const std::vector<ReplySpan>& more) {
    for (const ReplySpan& span : more) AppendSpan(spans, span.kind, span.text);
  };
  for (size_t size = first; size < text.size(); size = later) {
    take(parser.Append(text.substr(0, size)));
    text.remove_prefix(size);
  }
  take(parser.Finish(text));
  std::string shown;
  for (const auto& [kind, each] : spans)
    shown += "TRCA"[static_cast<int>(kind)] + ("[" + each + "]");
  return shown;
}

// The same, which must not depend on where the reply is split.
inline std::string Spans(const ReplySyntax& syntax, std::string_view text) {
  std::string bytewise = ParseInPieces(syntax, text, 1, 1);
  for (size_t place = 0; place <= text.size(); ++place) {
    EXPECT_EQ(ParseInPieces(syntax, text, place, SIZE_MAX), bytewise) << place;
  }
  return bytewise;
}

}  // namespace kvkeep
