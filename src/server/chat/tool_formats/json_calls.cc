#include "server/chat/tool_formats/json_calls.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>

#include "lib/base/strings.h"
#include "lib/json/json.h"
#include "server/chat/tool_formats/argument_grammar.h"
#include "server/text/spaced_json.h"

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

Result<std::string> JsonCallGrammar(const ReplyDemand& demand, std::string_view arguments_key,
                                    GrammarWriter& writer, std::string_view more_members) {
  const std::string after_name = GbnfLiteral(fmt::format(R"(", "{}": )", arguments_key));
  return NameAndArgumentsGrammar(demand, after_name, kJsonArguments, writer)
      .map([&](const std::string& call) {
        return fmt::format(R"({} {} {} "}}")", GbnfLiteral(R"({"name": ")"), call, more_members);
      });
}

bool HasOnlyCallMembers(const Json& call) {
  return call.size() == call.count("name") + call.count("arguments") + call.count("parameters") +
                            call.count("id") + (call.value("type", Json()) == "function");
}

std::string JsonCallText(const Json& call) {
  const Json& function = call["function"];
  return fmt::format(R"({{"name": {}, "arguments": {}}})", ToText(function["name"]),
                     SpacedJson(function["arguments"]));
}

bool JsonCall::Add(char byte, std::vector<ReplySpan>& spans) {
  const int32_t depth = nesting_.depth();
  if (closed_ || (depth == 0 && byte != '{' && !Trim({&byte, 1}).empty())) return false;
  if (depth == 1 && !nesting_.in_string() && strings_ == 1 && FirstKeyRulesItOut()) return false;
  std::string json;
  if (!repair_.Add(byte, json)) return false;
  // What follows empty arguments is likely to be the real ones.
  if (is_whole() && !has_argument_ && !rules_.has_id && json.starts_with(',')) {
    in_arguments_ = true;
    return false;
  }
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

bool NamedJsonCall::Add(char byte, std::vector<ReplySpan>& spans) {
  if (is_whole()) return false;
  if (!head_.ends_with(head_end_)) {
    head_ += byte;
    return head_.size() <= kMaxCallNameBytes;
  }
  if (!has_begun_) {
    if (Trim({&byte, 1}).empty()) return true;
    const std::string_view head =
        std::string_view(head_).substr(0, head_.size() - head_end_.size());
    const std::string_view name = Trim(head.substr(0, head.find(name_end_)));
    if (byte != '{' || name.empty()) return false;
    AppendSpan(spans, ReplySpan::Kind::kCall, name);
    has_begun_ = true;
  }
  std::string json;
  if (!repair_.Add(byte, json)) return false;
  EmitArguments(json, spans);
  return true;
}

}  // namespace kvkeep
