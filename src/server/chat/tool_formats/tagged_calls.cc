#include "server/chat/tool_formats/tagged_calls.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <tuple>
#include <utility>

#include "lib/base/strings.h"
#include "server/chat/tool_formats/tool_parameters.h"

namespace kvkeep {
namespace {

// Of valid JSON.
JsonTypes TypeOfText(std::string_view json) {
  switch (json[0]) {
    case '"':
      return kStringType;
    case '[':
      return kArrayType;
    case '{':
      return kObjectType;
    case 'n':
      return kNullType;
    case 't':
    case 'f':
      return kBooleanType;
    default:
      return kNumberType;
  }
}

bool FitsInArguments(std::string_view json) {
  JsonNesting nesting;
  return std::ranges::all_of(json, [&](char byte) {
    nesting.Add(byte);
    return nesting.depth() < kMaxReplyJsonDepth;
  });
}

// It is a string unless it is JSON that the schema allows, or the schema allows no bare string.
std::string TypedValue(std::string_view text, JsonTypes types) {
  const std::optional<std::string> json = RepairJson(Trim(text));
  const bool is_json =
      json && FitsInArguments(*json) &&
      ((types & kStringType) == 0 || (TypeOfText(*json) & types & ~kStringType) != 0);
  return is_json ? *json : ToText(text);
}

class TaggedCall final : public CallReader {
 public:
  TaggedCall(const ReplySyntax& syntax, const CallTags& tags)
      : syntax_(syntax),
        tags_(tags),
        padded_end_(fmt::format("{}{}", tags.arguments.padding, tags.arguments.value_end)) {}

  bool Add(char byte, std::vector<ReplySpan>& spans) override {
    if (state_ == State::kWhole) return false;
    if (state_ == State::kValue) {
      AddToValue(byte, spans);
      return true;
    }
    held_ += byte;
    if (held_.size() > kMaxCallNameBytes) return false;
    if (state_ == State::kBetween) return AddBetween(spans);
    if (state_ == State::kKey) {
      if (!TakeEnd(tags_.key_end)) return true;
      key_ = Trim(held_);
      held_.clear();
      state_ = State::kBeforeValue;
    }
    if (!TakeEnd(tags_.value_start)) return true;
    if (!Trim(held_).empty()) return false;
    BeginValue(spans);
    return true;
  }

  bool has_begun() const override { return !tool_.empty(); }
  bool is_whole() const override { return state_ == State::kWhole; }

 private:
  enum class State { kBetween, kKey, kBeforeValue, kValue, kWhole };

  bool TakeEnd(std::string_view tag) {
    if (!held_.ends_with(tag)) return false;
    held_.resize(held_.size() - tag.size());
    return true;
  }

  // The tool's name comes before the first tag, and only white space before the others.
  bool AddBetween(std::vector<ReplySpan>& spans) {
    const bool ends = TakeEnd(tags_.end);
    if (!ends && !TakeEnd(tags_.arguments.before_name)) return true;
    held_ = std::string(Trim(held_));
    if (!has_begun()) {
      if (!TakeEnd(Trim(tags_.after_name)) || held_.empty()) return false;
      if (held_.find_first_of("\n\"") != std::string::npos) return false;
      tool_ = std::exchange(held_, {});
      AppendSpan(spans, ReplySpan::Kind::kCall, tool_);
      EmitArguments("{", spans);
    }
    if (!held_.empty()) return false;
    if (ends) EmitArguments("}", spans);
    state_ = ends ? State::kWhole : State::kKey;
    return true;
  }

  void BeginValue(std::vector<ReplySpan>& spans) {
    held_.clear();
    state_ = State::kValue;
    types_ = syntax_.TypesOf(tool_, key_);
    value_nesting_ = {};
    at_value_start_ = true;
    EmitArguments(fmt::format("{}{}: {}", std::exchange(has_argument_, true) ? ", " : "",
                              ToText(key_), types_ == kStringType ? "\"" : ""),
                  spans);
  }

  // What can only be a string is sent as it comes. Any other value's type is known at its end.
  void AddToValue(char byte, std::vector<ReplySpan>& spans) {
    const std::string_view end = tags_.arguments.value_end;
    if (std::exchange(at_value_start_, false) && tags_.arguments.padding.starts_with(byte)) return;
    held_ += byte;
    if ((types_ & kStringType) == 0) value_nesting_.Add(byte);
    const bool ends = !value_nesting_.in_string() && (TakeEnd(padded_end_) || TakeEnd(end));
    if (types_ == kStringType) {
      while (!held_.empty() &&
             (ends || !(padded_end_.starts_with(held_) || end.starts_with(held_)))) {
        EmitArguments(EscapeForJson(held_[0]), spans);
        held_.erase(0, 1);
      }
    }
    if (!ends) return;
    EmitArguments(types_ == kStringType ? "\"" : TypedValue(held_, types_), spans);
    held_.clear();
    state_ = State::kBetween;
  }

  const ReplySyntax& syntax_;
  const CallTags& tags_;
  const std::string padded_end_;
  State state_ = State::kBetween;
  std::string held_;  // Since the last tag, less what has been sent.
  std::string tool_;
  std::string key_;
  JsonTypes types_ = kEveryType;
  JsonNesting value_nesting_;  // Of one that must be JSON, in whose strings a tag is text.
  bool at_value_start_ = false;
  bool has_argument_ = false;
};

}  // namespace

std::vector<ArgumentType> TaggedFormat::ArgumentTypes(const ReplyDemand& demand) const {
  std::vector<ArgumentType> listed;
  for (const auto& [tool, schema] : demand.tools) {
    const ToolParameters parameters(schema);
    for (const ToolParameter& parameter : parameters.list()) {
      listed.push_back({tool, parameter.name, parameter.types});
      if (!parameter.IsWrittenAsText(schema.strict))
        listed.back().types &= kEveryType - kStringType;
    }
  }
  std::ranges::sort(listed, {},
                    [](const ArgumentType& each) { return std::tie(each.tool, each.name); });
  return listed;
}

std::unique_ptr<CallReader> TaggedFormat::NewReader(const ReplySyntax& syntax) const {
  return std::make_unique<TaggedCall>(syntax, tags_);
}

void TaggedFormat::AdaptChat(Json& variables) const {
  if (!variables.contains("tools")) variables["tools"] = Json::array();
  ForEachOldCall(variables, [](Json& call) {
    Json& arguments = call["function"]["arguments"];
    if (!arguments.is_object()) arguments = Json{{"arguments", arguments}};
  });
}

Result<std::string> TaggedFormat::CallGrammar(const ReplyDemand& demand,
                                              GrammarWriter& writer) const {
  return NameAndArgumentsGrammar(demand, GbnfLiteral(tags_.after_name), tags_.arguments, writer)
      .map([&](const std::string& call) { return call + " " + GbnfLiteral(tags_.end); });
}

}  // namespace kvkeep
