#include "server/chat/reply_parser.h"

#include <utility>

#include "lib/base/strings.h"

namespace kvkeep {
namespace {

bool IsSpaceByte(char byte) { return Trim({&byte, 1}).empty(); }

}  // namespace

ReplyParser::ReplyParser(const ReplySyntax& syntax, StopStrings stops)
    : syntax_(syntax), reasoning_(syntax.reasoning), stops_(std::move(stops)) {
  Enter(State::kBeforeText);
}

std::vector<ReplySpan> ReplyParser::Append(std::string_view text) {
  AddParts(reasoning_.Append(text));
  return std::exchange(spans_, {});
}

std::vector<ReplySpan> ReplyParser::AppendHidden(std::string_view piece) {
  if (is_reasoning()) return {};
  AddParts(reasoning_.Finish(""));
  AddAnswer(stops_.AppendHidden(piece));
  return std::exchange(spans_, {});
}

std::vector<ReplySpan> ReplyParser::Finish(std::string_view text, bool cut_short) {
  AddParts(reasoning_.Finish(text));
  AddAnswer(stops_.Flush());
  if (state_ == State::kCall && !(cut_short ? call_->has_begun() : call_->is_whole())) GiveUpCall();
  if (state_ == State::kText || (state_ == State::kBeforeText && !has_call_)) {
    AppendSpan(spans_, ReplySpan::Kind::kText, space_ + mark_);
  }
  return std::exchange(spans_, {});
}

void ReplyParser::AddParts(const ReasoningParser::Parts& parts) {
  AppendSpan(spans_, ReplySpan::Kind::kReasoning, parts.reasoning);
  AddAnswer(stops_.Append(parts.answer));
}

void ReplyParser::AddAnswer(std::string_view text) {
  for (const char byte : text) Add(byte);
}

void ReplyParser::Add(char byte) {
  switch (state_) {
    case State::kBeforeText:
      return AddBeforeText(byte);
    case State::kText:
      return AddToText(byte);
    case State::kPlainText:
      return AddToPlainText(byte);
    case State::kCall:
      return AddToCall(byte);
    case State::kComplete:
    case State::kTooDeep:
      break;
  }
}

void ReplyParser::AddBeforeText(char byte) {
  const bool hermes = syntax_.tool_format == ToolFormat::kHermes;
  const bool parts_calls = has_call_ && (hermes ? byte == '}' : byte == ';' || byte == ',');
  if (mark_.empty() && (IsSpaceByte(byte) || parts_calls)) {
    space_ += byte;
    return;
  }
  if (!hermes && mark_.empty() && byte == '{') {
    OpenCall();
    return Add(byte);
  }
  mark_ += byte;
  const std::string_view opening = hermes ? kCallOpen : kPythonTag;
  const std::string_view closing = hermes && has_call_ ? kCallClose : "";
  if (mark_ == closing) return Enter(syntax_.single_call ? State::kComplete : State::kBeforeText);
  if (mark_ == opening) return hermes ? OpenCall() : Enter(State::kBeforeText);
  if (!opening.starts_with(mark_) && !closing.starts_with(mark_)) Reread(TextState());
}

void ReplyParser::AddToText(char byte) {
  if (mark_.empty() && byte == '\n') {
    return AppendSpan(spans_, ReplySpan::Kind::kText, std::exchange(space_, "\n"));
  }
  mark_ += byte;
  if (mark_ == kCallOpen) return OpenCall();
  if (kCallOpen.starts_with(mark_)) return;
  AppendSpan(spans_, ReplySpan::Kind::kText, std::exchange(space_, {}) + mark_[0]);
  mark_.erase(0, 1);
  Reread(state_);
}

void ReplyParser::AddToPlainText(char byte) {
  AppendSpan(spans_, ReplySpan::Kind::kText, {&byte, 1});
  if (syntax_.text_is_json) text_nesting_.Add(byte);
  if (text_nesting_.depth() > kMaxReplyJsonDepth) Enter(State::kTooDeep);
}

void ReplyParser::AddToCall(char byte) {
  if (!call_->Add(byte, spans_)) {
    if (call_->is_whole()) {
      has_call_ = true;
      Enter(State::kBeforeText);
    } else {
      GiveUpCall();
    }
    return Add(byte);
  }
  if (call_->nesting().depth() > kMaxReplyJsonDepth) {
    if (!call_->has_begun()) GiveUpCall();
    Enter(State::kTooDeep);
  }
}

void ReplyParser::OpenCall() {
  if (has_call_ && syntax_.single_call) return Enter(State::kComplete);
  call_.emplace(syntax_);
  state_ = State::kCall;  // What is held back stays so, in case this is no call.
}

void ReplyParser::GiveUpCall() {
  if (call_->has_begun()) AppendSpan(spans_, ReplySpan::Kind::kRetraction, {});
  AppendSpan(spans_, ReplySpan::Kind::kText, space_ + mark_ + call_->written());
  if (syntax_.text_is_json) text_nesting_ = call_->nesting();
  Enter(TextState());
}

void ReplyParser::Reread(State state) {
  const std::string held = space_ + mark_;
  Enter(state);
  AddAnswer(held);
}

void ReplyParser::Enter(State state) {
  const bool can_call = syntax_.tool_format != ToolFormat::kNone;
  state_ = state == State::kBeforeText && !can_call ? State::kPlainText : state;
  space_.clear();
  mark_.clear();
}

ReplyParser::State ReplyParser::TextState() const {
  return syntax_.tool_format == ToolFormat::kHermes && !syntax_.text_is_json ? State::kText
                                                                             : State::kPlainText;
}

}  // namespace kvkeep
