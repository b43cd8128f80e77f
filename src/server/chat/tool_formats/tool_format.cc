#include "server/chat/tool_formats/tool_format.h"

#include <array>

namespace kvkeep {

std::span<const ToolFormat* const> ToolFormats() {
  static const std::array kFormats = {&HermesFormat(), &Llama3JsonFormat()};
  return kFormats;
}

bool ReplySyntax::IsMark(std::string_view piece) const {
  if (piece == kReasoningOpen || piece == kReasoningClose) return reasoning != Reasoning::kNone;
  return tool_format != nullptr && tool_format->IsMark(piece);
}

void AnswerParser::Append(std::string_view text) {
  for (const char byte : text) {
    if (stop_ == Stop::kNone) Add(byte);
  }
}

void AnswerParser::Add(char byte) {
  Emit(ReplySpan::Kind::kText, {&byte, 1});
  if (syntax_.text_is_json) text_nesting_.Add(byte);
  if (text_nesting_.depth() > kMaxReplyJsonDepth) stop_ = Stop::kTooDeep;
}

}  // namespace kvkeep
