#include "server/chat/call_parser.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>

#include "lib/base/strings.h"
#include "lib/json/json.h"

namespace kvkeep {
namespace {

// Models of either format are known to use the other's word.
bool NamesArguments(std::string_view key) { return key == "arguments" || key == "parameters"; }

Json ParseCall(const std::string& text) {
  return Json::parse(text, nullptr, /*allow_exceptions=*/false);
}

std::string NameIn(const Json& call) {
  const auto name = call.find("name");
  return name != call.end() && name->is_string() ? name->get<std::string>() : "";
}

// Any other member may be an argument that the model put in the wrong place.
bool HasOnlyName(const Json& call, ToolFormat format) {
  if (format == ToolFormat::kLlama3) return call.size() == 1;
  const auto count = [&](const char* key) { return call.count(key); };
  return call.size() == count("name") + count("arguments") + count("parameters") +
                            (call.value("type", Json()) == "function");
}

}  // namespace

void JsonNesting::Add(char byte) {
  if (in_string_) {
    in_string_ = escaped_ || byte != '"';
    escaped_ = !escaped_ && byte == '\\';
  } else if (byte == '"') {
    in_string_ = true;
  } else if (byte == '{' || byte == '[') {
    ++depth_;
  } else if (byte == '}' || byte == ']') {
    --depth_;
  }
}

bool CallParser::Add(char byte, std::vector<ReplySpan>& spans) {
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

void CallParser::AddJson(char byte, std::vector<ReplySpan>& spans) {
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
  if (in_string && !nesting_.in_string()) ++strings_;
  if (nesting_.depth() == 2 && nested_begin_ == 0) TryBeginEarly(spans);
  if (depth == 2 && nesting_.depth() == 1 && nested_end_ == 0) nested_end_ = held_.size();
  if (closed_) TryWhole(spans);
}

// With no mark around calls, this lets most answers in JSON be streamed.
bool CallParser::FirstKeyRulesItOut() const {
  return syntax_.tool_format == ToolFormat::kLlama3 && !is_call_ && held_.ends_with('"') &&
         std::ranges::none_of(
             std::initializer_list<std::string_view>{R"("name")", R"("type")", R"("arguments")",
                                                     R"("parameters")"},
             [&](std::string_view key) { return held_.ends_with(key); });
}

void CallParser::TryBeginEarly(std::vector<ReplySpan>& spans) {
  nested_begin_ = held_.size() - 1;
  const Json head = ParseCall(held_ + "}}");
  nested_is_arguments_ = head.is_object() && NamesArguments(std::prev(head.end()).key());
  in_arguments_ = nested_is_arguments_ && Begin(NameIn(head), spans);
  if (in_arguments_) AppendSpan(spans, ReplySpan::Kind::kArguments, "{");
}

// For arguments that come before the name, are written as a string, or are left out.
void CallParser::TryWhole(std::vector<ReplySpan>& spans) {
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
  } else if (!given.is_null() || !HasOnlyName(call, syntax_.tool_format)) {
    return;
  }
  if (!arguments.empty() && Begin(NameIn(call), spans))
    AppendSpan(spans, ReplySpan::Kind::kArguments, arguments);
}

// Between marks, a call of an unknown tool is still a call: its client can tell the model so.
bool CallParser::Begin(const std::string& name, std::vector<ReplySpan>& spans) {
  is_call_ = syntax_.tool_format == ToolFormat::kHermes ? !name.empty()
                                                        : syntax_.tool_names.contains(name);
  if (is_call_) AppendSpan(spans, ReplySpan::Kind::kCall, name);
  return is_call_;
}

}  // namespace kvkeep
