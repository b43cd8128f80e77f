#include "server/chat/reasoning_parser.h"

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

}  // namespace kvkeep
