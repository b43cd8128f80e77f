#include "server/chat/tool_formats/json_calls.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <string_view>

#include "lib/base/strings.h"
#include "lib/json/json.h"

namespace kvkeep {
namespace {

// Models are known to use the word of another format than their own.
bool NamesArguments(std::string_view key) { return key == "arguments" || key == "parameters"; }

Json ParseCall(const std::string& text) {
  return Json::parse(text, nullptr, /*allow_exceptions=*/false);
}

std::string NameIn(const Json& call) {
  const auto name = call.find("name");
  return name != call.end() && name->is_string() ? name->get<std::string>() : "";
}

}  // namespace

bool MayWriteJsonCalls(std::string_view source) {
  const auto has = [&](std::string_view text) { return source.find(text) != std::string::npos; };
  return has("tools") && !has("<function=") && !has("<arg_key>");
}

Result<std::string> JsonCallGrammar(const ReplyDemand& demand, std::string_view arguments_key,
                                    GrammarWriter& writer) {
  std::map<std::string, std::string> arguments_by_head;
  // The strict ones go first, so that the others do not use up the limits.
  for (const bool strict : {true, false}) {
    for (const auto& [name, parameters] : demand.tools) {
      if (parameters.strict != strict) continue;
      const bool followed = strict || demand.calls == ReplyDemand::Calls::kRequired;
      Result<std::string> rule = writer.Arguments(followed ? parameters : JsonSchema{});
      if (!rule) return rule;
      arguments_by_head[fmt::format(R"({{"name": "{}", "{}": )", name, arguments_key)] = *rule;
    }
  }
  return writer.OneOf(arguments_by_head) + R"( "}")";
}

bool JsonCall::Add(char byte, std::vector<ReplySpan>& spans) {
  const int32_t depth = nesting_.depth();
  if (closed_ || (depth == 0 && byte != '{' && !Trim({&byte, 1}).empty())) return false;
  if (depth == 1 && !nesting_.in_string() && strings_ == 1 && FirstKeyRulesItOut()) return false;
  std::string json;
  if (!repair_.Add(byte, json)) return false;
  // What follows empty arguments is likely to be the real ones.
  if (is_whole() && !has_argument_ && json.starts_with(',')) {
    in_arguments_ = true;
    return false;
  }
  written_ += byte;
  for (const char each : json) AddJson(each, spans);
  return true;
}

void JsonCall::AddJson(char byte, std::vector<ReplySpan>& spans) {
  const int32_t depth = nesting_.depth();
  const bool in_string = nesting_.in_string();
  nesting_.Add(byte);
  closed_ = depth == 1 && nesting_.depth() == 0;
  if (is_call_) {
    if (in_arguments_) AppendSpan(spans, ReplySpan::Kind::kArguments, {&byte, 1});
    has_argument_ |= in_arguments_ && byte == '"';
    in_arguments_ = in_arguments_ && nesting_.depth() > 1;
    return;
  }
  held_ += byte;
  // Until the object is known to be a call, this notes where its first key and its arguments are.
  if (in_string && !nesting_.in_string()) ++strings_;
  if (nesting_.depth() == 2 && nested_begin_ == 0) TryBeginEarly(spans);
  if (depth == 2 && nesting_.depth() == 1 && nested_end_ == 0) nested_end_ = held_.size();
  if (closed_) TryWhole(spans);
}

bool JsonCall::FirstKeyRulesItOut() const {
  return !rules_.first_keys.empty() && !is_call_ && held_.ends_with('"') &&
         std::ranges::none_of(rules_.first_keys,
                              [&](std::string_view key) { return held_.ends_with(key); });
}

// The usual order is the name and then the arguments, and the call then begins at their brace.
void JsonCall::TryBeginEarly(std::vector<ReplySpan>& spans) {
  nested_begin_ = held_.size() - 1;
  const Json head = ParseCall(held_ + "}}");
  nested_is_arguments_ = head.is_object() && NamesArguments(std::prev(head.end()).key());
  in_arguments_ = nested_is_arguments_ && Begin(NameIn(head), spans);
  if (in_arguments_) AppendSpan(spans, ReplySpan::Kind::kArguments, "{");
}

// For arguments that come before the name, are written as a string, or are left out.
void JsonCall::TryWhole(std::vector<ReplySpan>& spans) {
  const Json call = ParseCall(held_);
  if (!call.is_object()) return;
  const Json given = call.value("arguments", call.value("parameters", Json()));
  std::string arguments = "{}";
  if (nested_is_arguments_) {
    arguments = held_.substr(nested_begin_, nested_end_ - nested_begin_);
  } else if (given.is_object()) {
    arguments = given.dump();
  } else if (given.is_string()) {
    const std::string_view text = Trim(given.get_ref<const std::string&>());
    if (!text.empty()) arguments = RepairJsonObject(text).value_or("");
  } else if (!given.is_null() || !rules_.needs_no_arguments(call)) {
    return;
  }
  if (!arguments.empty() && Begin(NameIn(call), spans))
    AppendSpan(spans, ReplySpan::Kind::kArguments, arguments);
}

bool JsonCall::Begin(const std::string& name, std::vector<ReplySpan>& spans) {
  is_call_ = rules_.tool_names != nullptr ? rules_.tool_names->contains(name) : !name.empty();
  if (is_call_) AppendSpan(spans, ReplySpan::Kind::kCall, name);
  return is_call_;
}

void JsonCallsParser::Add(char byte) {
  if (!call_) return in_text_ ? AddToText(byte) : AddBeforeText(byte);
  if (call_->Add(byte, spans_)) {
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

void JsonCallsParser::Finish(bool cut_short) {
  if (stop_ != Stop::kNone) return;
  if (call_) {
    if (!(cut_short ? call_->has_begun() : call_->is_whole())) GiveUpCall();
  } else if (in_text_ || !has_call_) {
    Emit(ReplySpan::Kind::kText, space_ + mark_);
  }
}

bool JsonCallsParser::HoldSpace(char byte, std::string_view separators) {
  const bool separates = has_call_ && separators.find(byte) != std::string_view::npos;
  if (!mark_.empty() || !(separates || Trim({&byte, 1}).empty())) return false;
  space_ += byte;
  return true;
}

void JsonCallsParser::DropHeld() {
  space_.clear();
  mark_.clear();
}

void JsonCallsParser::RereadAsText() {
  const std::string held = space_ + mark_;
  DropHeld();
  in_text_ = true;
  Append(held);
}

// What is held back stays so, in case this is no call.
void JsonCallsParser::OpenCall() {
  if (has_call_ && syntax_.single_call) stop_ = Stop::kComplete;
  call_.emplace(rules_);
}

void JsonCallsParser::GiveUpCall() {
  if (call_->has_begun()) Emit(ReplySpan::Kind::kRetraction, {});
  Emit(ReplySpan::Kind::kText, space_ + mark_ + call_->written());
  if (syntax_.text_is_json) text_nesting_ = call_->nesting();
  call_.reset();
  DropHeld();
  in_text_ = true;
}

}  // namespace kvkeep
