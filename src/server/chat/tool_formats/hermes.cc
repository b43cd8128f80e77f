// Hermes's format, which is also Qwen's. Calls may come anywhere in a reply:
//
//   <tool_call>
//   {"name": "f", "arguments": {...}}
//   </tool_call>
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "server/chat/tool_formats/json_calls.h"

namespace kvkeep {
namespace {

constexpr std::string_view kCallOpen = "<tool_call>";
constexpr std::string_view kCallClose = "</tool_call>";

// Any other member may be an argument that the model put in the wrong place.
bool HasOnlyCallMembers(const Json& call) {
  return call.size() == call.count("name") + call.count("arguments") + call.count("parameters") +
                            (call.value("type", Json()) == "function");
}

class HermesParser final : public JsonCallsParser {
 public:
  // Between marks, a call of an unknown tool is still a call: its client can tell the model so.
  explicit HermesParser(const ReplySyntax& syntax)
      : JsonCallsParser(syntax, {.needs_no_arguments = HasOnlyCallMembers}) {}

 private:
  void AddBeforeText(char byte) override {
    // Models often close a call with a brace too many.
    if (HoldSpace(byte, /*separators=*/"}")) return;
    mark_ += byte;
    const std::string_view closing = has_call() ? kCallClose : "";
    if (mark_ == kCallOpen) return OpenCall();
    if (mark_ == closing) {
      if (syntax_.single_call) stop_ = Stop::kComplete;
      return DropHeld();
    }
    if (!kCallOpen.starts_with(mark_) && !closing.starts_with(mark_)) RereadAsText();
  }

  void AddToText(char byte) override {
    if (syntax_.text_is_json) return JsonCallsParser::AddToText(byte);
    // Templates write one line break between text and a call, so only the last is held back.
    if (mark_.empty() && byte == '\n') {
      return Emit(ReplySpan::Kind::kText, std::exchange(space_, "\n"));
    }
    mark_ += byte;
    if (mark_ == kCallOpen) return OpenCall();
    if (kCallOpen.starts_with(mark_)) return;
    Emit(ReplySpan::Kind::kText, std::exchange(space_, {}) + mark_[0]);
    mark_.erase(0, 1);
    RereadAsText();
  }
};

class Hermes final : public ToolFormat {
 public:
  std::string_view name() const override { return "hermes"; }

  bool Detect(std::string_view source) const override {
    return MayWriteJsonCalls(source) && source.find(kCallOpen) != std::string_view::npos;
  }

  bool IsMark(std::string_view piece) const override {
    return piece == kCallOpen || piece == kCallClose;
  }

  // Hermes's own template needs a list of tools, and a description and parameters for each.
  void AdaptChat(Json& variables) const override {
    Json& tools = variables["tools"];
    if (tools.is_null()) tools = Json::array();
    for (Json& tool : tools) {
      Json& function = tool["function"];
      if (function["description"].is_null()) function["description"] = "";
      if (function["parameters"].is_null()) function["parameters"] = Json::object();
    }
  }

  std::unique_ptr<AnswerParser> NewParser(const ReplySyntax& syntax) const override {
    return std::make_unique<HermesParser>(syntax);
  }

  std::string TextGrammar(GrammarWriter& writer) const override {
    return writer.TextWithout(kCallOpen);
  }

  Result<std::string> CallsGrammar(const ReplyDemand& demand, const std::string& text,
                                   GrammarWriter& writer) const override {
    return JsonCallGrammar(demand, "arguments", writer).map([&](const std::string& object) {
      std::string calls = writer.Rule(fmt::format(R"({} "\n" {} "\n" {})", GbnfLiteral(kCallOpen),
                                                  object, GbnfLiteral(kCallClose)));
      if (!demand.single_call) calls = writer.Rule(fmt::format(R"({0} ("\n" {0})*)", calls));
      return text.empty() ? calls : text + " " + calls;
    });
  }
};

}  // namespace

const ToolFormat& HermesFormat() {
  static const Hermes kFormat;
  return kFormat;
}

}  // namespace kvkeep
