#include "server/chat/reply_parser.h"

#include <utility>

namespace kvkeep {

ReplyParser::ReplyParser(const ReplySyntax& syntax, StopStrings stops)
    : reasoning_(syntax.reasoning_format->NewParser(syntax)),
      stops_(std::move(stops)),
      answer_(syntax.tool_format != nullptr ? syntax.tool_format->NewParser(syntax)
                                            : std::make_unique<AnswerParser>(syntax)) {}

std::vector<ReplySpan> ReplyParser::Append(std::string_view text) {
  reasoning_->Append(text);
  PassOn();
  return answer_->TakeSpans();
}

std::vector<ReplySpan> ReplyParser::AppendHidden(std::string_view piece) {
  if (is_reasoning()) return {};
  // What was held back came before the token, and a stop string may span both.
  reasoning_->Flush();
  PassOn();
  answer_->Append(stops_.AppendHidden(piece));
  return answer_->TakeSpans();
}

std::vector<ReplySpan> ReplyParser::Finish(std::string_view text, bool cut_short) {
  reasoning_->Append(text);
  reasoning_->Flush();
  PassOn();
  answer_->Append(stops_.Flush());
  answer_->Finish(cut_short);
  answer_->Emit(ReplySpan::Kind::kReasoning, late_reasoning_);
  return answer_->TakeSpans();
}

void ReplyParser::PassOn() {
  for (const auto& [kind, text] : reasoning_->TakeSpans()) {
    if (kind == ReplySpan::Kind::kText) {
      answer_->Append(stops_.Append(text));
    } else if (answer_->has_opened_call()) {
      late_reasoning_ += text;
    } else if (stops_.stop_string().empty()) {
      answer_->Emit(kind, text);
    }
  }
}

}  // namespace kvkeep
