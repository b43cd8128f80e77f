// LFM2's format, a list of calls in Python:
//
//   <|tool_call_start|>[f(a="text", b=True), g()]<|tool_call_end|>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "lib/base/strings.h"
#include "server/chat/tool_formats/argument_grammar.h"
#include "server/chat/tool_formats/marked_format.h"
#include "server/text/spaced_json.h"

namespace kvkeep {
namespace {

// Arguments must have names, and values that are literals. JsonRepair knows Python's.
class PythonCall final : public CallReader {
 public:
  bool Add(char byte, std::vector<ReplySpan>& spans) override {
    if (state_ == State::kWhole) return false;
    if (state_ == State::kValue) return AddToValue(byte, spans);
    if (std::string_view("()=,\"'").find(byte) == std::string_view::npos) {
      name_ += byte;
      return name_.size() <= kMaxCallNameBytes;
    }
    const std::string name(Trim(std::exchange(name_, {})));
    if (state_ == State::kName) {
      if (byte != '(' || name.empty()) return false;
      AppendSpan(spans, ReplySpan::Kind::kCall, name);
      EmitArguments("{", spans);
      state_ = State::kKey;
    } else if (byte == '=' && !name.empty()) {
      EmitArguments(
          fmt::format("{}{}: ", std::exchange(has_argument_, true) ? ", " : "", ToText(name)),
          spans);
      repair_ = {};
      state_ = State::kValue;
    } else if (byte == ')' && name.empty()) {
      EmitArguments("}", spans);
      state_ = State::kWhole;
    } else {
      return false;
    }
    return true;
  }

  bool has_begun() const override { return state_ != State::kName; }
  bool is_whole() const override { return state_ == State::kWhole; }

 private:
  enum class State { kName, kKey, kValue, kWhole };

  bool AddToValue(char byte, std::vector<ReplySpan>& spans) {
    std::string json;
    if (!nesting_.in_string() && nesting_.depth() == 1 && (byte == ',' || byte == ')')) {
      // Only what follows a number or a constant ends it.
      if (!repair_.Add(' ', json) || !repair_.is_whole()) return false;
      EmitArguments(Trim(json), spans);
      state_ = State::kKey;
      return byte == ',' || Add(byte, spans);
    }
    // A tuple becomes an array.
    if (!nesting_.in_string() && (byte == '(' || byte == ')')) byte = byte == '(' ? '[' : ']';
    if (!repair_.Add(byte, json)) return false;
    EmitArguments(json, spans);
    return true;
  }

  State state_ = State::kName;
  std::string name_;  // Of the tool, or of an argument.
  JsonRepair repair_;
  bool has_argument_ = false;
};

// Inside a list or a dict, constants are JSON's, as in the grammar.
std::string PythonValue(const Json& value) {
  if (value.is_boolean()) return value == true ? "True" : "False";
  return value.is_null() ? "None" : SpacedJson(value);
}

std::string PythonCallText(const Json& call) {
  const Json& function = call["function"];
  const Json& given = function["arguments"];
  std::vector<std::string> arguments;
  for (const auto& [name, value] : given.items()) {
    arguments.push_back((given.is_object() ? name + "=" : "") + PythonValue(value));
  }
  return fmt::format("{}({})", function.value("name", ""), fmt::join(arguments, ", "));
}

class Lfm2 final : public MarkedFormat {
 public:
  Lfm2()
      : MarkedFormat({.open = "<|tool_call_start|>",
                      .first = "[",
                      .next = ", ",
                      .close = "]<|tool_call_end|>",
                      .again = ",",
                      .ends = {"]", "<|tool_call_end|>"},
                      .tokens = {"<|tool_call_start|>", "<|tool_call_end|>"}}) {}

  std::string_view name() const override { return "lfm2"; }

  // Most of its templates have nothing of calls, and are known by how they list tools.
  bool Detect(std::string_view source) const override {
    return Mentions(source, layout().open) || Mentions(source, "List of tools: [") ||
           Mentions(source, "<|tool_list_start|>");
  }

  void PrepareChat(Json& variables, const TemplateGaps& gaps) const override {
    if (gaps.calls) WriteCallsAsText(variables, PythonCallText);
  }

  std::unique_ptr<CallReader> NewReader(const ReplySyntax& /*syntax*/) const override {
    return std::make_unique<PythonCall>();
  }

 private:
  Result<std::string> CallGrammar(const ReplyDemand& demand, GrammarWriter& writer) const override {
    constexpr ArgumentSpelling kSpelling = {
        .values = ArgumentSpelling::Values::kPython, .after_name = "=", .separator = ", "};
    return NameAndArgumentsGrammar(demand, GbnfLiteral("("), kSpelling, writer)
        .map([](const std::string& call) { return call + " " + GbnfLiteral(")"); });
  }
};

}  // namespace

const ToolFormat& Lfm2Format() {
  static const Lfm2 kFormat;
  return kFormat;
}

}  // namespace kvkeep
