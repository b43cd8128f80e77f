#include "server/chat/tool_formats/calls_parser.h"

#include <utility>

#include "lib/base/strings.h"

namespace kvkeep {

void CallReader::EmitArguments(std::string_view json, std::vector<ReplySpan>& spans) {
  for (const char byte : json) nesting_.Add(byte);
  AppendSpan(spans, ReplySpan::Kind::kArguments, json);
}

void CallsParser::Add(char byte) {
  if (!call_) return in_text_ ? AddToText(byte) : AddBeforeText(byte);
  if (AddToCall(byte)) {
    written_ += byte;
    if (call_->nesting().depth() <= kMaxReplyJsonDepth) return;
    if (!call_->has_begun()) GiveUpCall();
    stop_ = Stop::kTooDeep;
    return;
  }
  // The byte is not the call's, so it is read again once the call is settled.
  if (call_->is_whole()) {
    has_call_ = true;
    in_text_ = false;
    call_.reset();
    DropHeld();
  } else {
    GiveUpCall();
  }
  Add(byte);
}

// A lead has no white space. Only a part of one is no call, and may end inside a character.
bool CallsParser::AddToCall(char byte) {
  if (lead_.starts_with(byte)) {
    lead_.remove_prefix(1);
    return true;
  }
  if (!lead_.empty()) {
    if (!written_.empty() && !Trim({&written_.back(), 1}).empty()) return false;
    if (Trim({&byte, 1}).empty()) return true;
    lead_ = {};
  }
  return call_->Add(byte, spans_);
}

void CallsParser::Finish(bool cut_short) {
  if (stop_ != Stop::kNone) return;
  if (call_) {
    if (!(cut_short ? call_->has_begun() : call_->is_whole())) GiveUpCall();
  } else if (in_text_ || !has_call_) {
    Emit(ReplySpan::Kind::kText, space_ + mark_);
  }
}

bool CallsParser::HoldSpace(char byte, std::string_view separators) {
  const bool separates = has_call_ && separators.find(byte) != std::string_view::npos;
  if (!mark_.empty() || !(separates || Trim({&byte, 1}).empty())) return false;
  space_ += byte;
  return true;
}

void CallsParser::DropHeld() {
  space_.clear();
  mark_.clear();
}

void CallsParser::RereadAsText() {
  const std::string held = space_ + mark_;
  DropHeld();
  in_text_ = true;
  Append(held);
}

// What is held back stays so, in case this is no call.
void CallsParser::OpenCall(std::unique_ptr<CallReader> call, std::string_view lead) {
  if (has_call_ && syntax_.single_call) stop_ = Stop::kComplete;
  call_ = std::move(call);
  lead_ = lead;
  written_.clear();
}

void CallsParser::GiveUpCall() {
  if (call_->has_begun()) Emit(ReplySpan::Kind::kRetraction, {});
  Emit(ReplySpan::Kind::kText, space_ + mark_ + written_);
  if (syntax_.text_is_json) text_nesting_ = call_->nesting();
  call_.reset();
  DropHeld();
  in_text_ = true;
}

}  // namespace kvkeep
