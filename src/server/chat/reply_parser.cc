#include "server/chat/reply_parser.h"

#include <utility>

#include "lib/base/strings.h"

namespace kvkeep {

ReasoningParser::ReasoningParser(ReplySyntax::Reasoning reasoning) {
  if (reasoning == ReplySyntax::Reasoning::kMayOpen) state_ = State::kBefore;
  if (reasoning == ReplySyntax::Reasoning::kOpenedByPrompt) state_ = State::kInside;
}

ReasoningParser::Parts ReasoningParser::Append(std::string_view text) {
  Parts parts;
  for (const char byte : text) Add(byte, parts);
  return parts;
}

ReasoningParser::Parts ReasoningParser::Finish(std::string_view text) {
  Parts parts = Append(text);
  (is_open() ? parts.reasoning : parts.answer) += TakeHeld();
  return parts;
}

// Only white space may come before the block. Templates write the line breaks that follow it.
void ReasoningParser::Add(char byte, Parts& parts) {
  if (state_ == State::kInside) return AddInside(byte, parts);
  if (state_ == State::kAfter && byte == '\n') return;
  if (state_ == State::kBefore) {
    (mark_.empty() && Trim({&byte, 1}).empty() ? space_ : mark_) += byte;
    if (mark_ != kReasoningOpen && kReasoningOpen.starts_with(mark_)) return;
    state_ = mark_ == kReasoningOpen ? State::kInside : State::kAnswer;
    if (const std::string held = TakeHeld(); !is_open()) parts.answer += held;
    return;
  }
  state_ = State::kAnswer;
  parts.answer += byte;
}

// Line breaks at either end of the reasoning are the template's too, so those at its start are
// dropped, and the others are held back until more reasoning follows.
void ReasoningParser::AddInside(char byte, Parts& parts) {
  if (mark_.empty() && byte == '\n') {
    if (has_reasoning_) space_ += byte;
    return;
  }
  mark_ += byte;
  if (mark_ == kReasoningClose) {
    TakeHeld();
    state_ = State::kAfter;
  } else if (!kReasoningClose.starts_with(mark_)) {
    // Only the first byte is known to be no mark. The rest may begin one.
    has_reasoning_ = true;
    const std::string rest = mark_.substr(1);
    mark_.resize(1);
    parts.reasoning += TakeHeld();
    for (const char each : rest) AddInside(each, parts);
  }
}

std::string ReasoningParser::TakeHeld() {
  return std::exchange(space_, {}) + std::exchange(mark_, {});
}

ReplyParser::ReplyParser(const ReplySyntax& syntax, StopStrings stops)
    : reasoning_(syntax.reasoning),
      stops_(std::move(stops)),
      answer_(syntax.tool_format != nullptr ? syntax.tool_format->NewParser(syntax)
                                            : std::make_unique<AnswerParser>(syntax)) {}

std::vector<ReplySpan> ReplyParser::Append(std::string_view text) {
  AddParts(reasoning_.Append(text));
  return answer_->TakeSpans();
}

std::vector<ReplySpan> ReplyParser::AppendHidden(std::string_view piece) {
  if (is_reasoning()) return {};
  // What was held back came before the token, and a stop string may span both.
  AddParts(reasoning_.Finish(""));
  answer_->Append(stops_.AppendHidden(piece));
  return answer_->TakeSpans();
}

std::vector<ReplySpan> ReplyParser::Finish(std::string_view text, bool cut_short) {
  AddParts(reasoning_.Finish(text));
  answer_->Append(stops_.Flush());
  answer_->Finish(cut_short);
  return answer_->TakeSpans();
}

void ReplyParser::AddParts(const ReasoningParser::Parts& parts) {
  answer_->Emit(ReplySpan::Kind::kReasoning, parts.reasoning);
  answer_->Append(stops_.Append(parts.answer));
}

}  // namespace kvkeep
