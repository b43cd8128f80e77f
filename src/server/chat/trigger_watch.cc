#include "server/chat/trigger_watch.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace kvkeep {
namespace {

std::string WithoutLeadingSpace(std::string text) {
  text.erase(0, text.find_first_not_of(" \t\r\n"));
  return text;
}

}  // namespace

TriggerWatch::TriggerWatch(const ReplySyntax& syntax, Grammar grammar)
    : grammar_(std::move(grammar)), reasoning_(syntax.reasoning_format->NewParser(syntax)) {
  for (const Trigger& trigger : grammar_.triggers) {
    longest_trigger_bytes_ = std::max(longest_trigger_bytes_, trigger.text.size());
  }
}

std::optional<TriggerWatch::Match> TriggerWatch::Find(std::string_view piece) const {
  if (reasoning_->is_open()) return std::nullopt;
  const std::string tail = tail_ + std::string(piece);
  const std::string start = start_ ? WithoutLeadingSpace(*start_ + std::string(piece)) : "";
  std::optional<Match> first;
  for (const Trigger& trigger : grammar_.triggers) {
    if (trigger.leads && !start.starts_with(trigger.text)) continue;
    const std::string& text = trigger.leads ? start : tail;
    const size_t at = text.find(trigger.text);
    if (at == std::string::npos) continue;
    const size_t after = text.size() - at - trigger.text.size();
    if (after >= piece.size() || (first && first->end <= piece.size() - after)) continue;
    first = Match{&trigger, piece.size() - after};
  }
  return first;
}

void TriggerWatch::Add(std::string_view piece) {
  const bool was_reasoning = reasoning_->is_open();
  reasoning_->Append(piece);
  reasoning_->TakeSpans();
  tail_ += piece;
  tail_.erase(0, tail_.size() - std::min(tail_.size(), longest_trigger_bytes_));
  if (was_reasoning) {
    start_ = "";
  } else if (start_) {
    start_ = WithoutLeadingSpace(*start_ + std::string(piece));
    if (start_->size() >= longest_trigger_bytes_) start_.reset();
  }
}

std::string TriggerWatch::GbnfAfter(std::string_view head, const Trigger& trigger) const {
  return fmt::format("{}root ::= {} {}\n", grammar_.gbnf, GbnfLiteral(head), trigger.rest);
}

}  // namespace kvkeep
